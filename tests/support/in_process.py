"""Run the stages in the test's own process, where they see its patches and take milliseconds."""

from collections import defaultdict

from shardmill.storage.store import Store
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.maintenance import compact as compaction
from shardmill.tasks.maintenance import delete as deletion
from shardmill.tasks.pipeline import Pipeline
from shardmill.tasks.progress import Observer


class InProcessCluster:
    """An `Executor` that calls the function directly. It reverses the items, since no order is guaranteed.

    Args:
        parallelism: The result of `get_parallelism`.
        after_rewrite: Called once, after the first map that rewrites chunks, to act as a concurrent writer.
    """

    def __init__(self, parallelism=2, after_rewrite=None):
        self._parallelism = parallelism
        self._after_rewrite = after_rewrite
        self._items_by_function = defaultdict(list)

    def get_parallelism(self, work_nbytes):
        return self._parallelism

    def map_unordered(self, function, items, *shared, work_nbytes=None, split_item=None, on_progress=None):
        for item in reversed(list(items)):
            self._items_by_function[function.__name__].append(item)
            yield item, function(item, *shared)
        if function.__name__.startswith("rewrite") and self._after_rewrite:
            callback = self._after_rewrite
            self._after_rewrite = None
            callback()

    def validate_paths_visible(self, paths):
        pass

    def get_items(self, function_name):
        """Return the items that the function of that name has received."""
        return self._items_by_function[function_name]


def ingest(*sources, to, cluster=None, observer=None, options=None, source_options=None, **settings):
    run_settings = Settings.load(sources=list(sources), dataset=to, **settings)
    executor = cluster or InProcessCluster()
    return Pipeline(run_settings, Store(to, options), executor, observer or Observer(), source_options).run()


def delete(dataset, column, *values, cluster=None, **options):
    return deletion.delete_rows(
        Store(dataset), column, list(map(str, values)), cluster or InProcessCluster(), **options
    )


def compact(dataset, cluster=None, **options):
    return compaction.compact_dataset(Store(dataset), cluster or InProcessCluster(), **options)
