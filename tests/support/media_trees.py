"""A directory of media files that changes at random, and a comparable description of its plan."""

import os
import random
import shutil
import time

from shardmill.discover.media_files.file_sets import decode_set_samples
from shardmill.errors import ShardmillError
from shardmill.storage.store import Store
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.pipeline import Pipeline
from shardmill.tasks.progress import Observer
from tests.support.shards import encode_jsonl, write_bytes

PERMISSIVE_SETTINGS = {"parallel_shards": "append", "max_rejected_rows": "100%"}
"""Random names can give parallel directories, or a sample with both a `.jpg` and a `.jpeg`."""

_DIRECTORIES = ("ant", "ant/more", "ant-lion", "bee", "cat/lang=en", "dog", "_hidden")
_STEMS = ("a", "a.1", "a-b", "b", "b.seg", "c", "d", "e", "f", "g")
_SUFFIXES = (".jpg", ".jpg", ".jpg", ".jpeg", ".txt", ".seg.jpg")
_SETTINGS = {
    "prune": [False, True, True],
    "rebuild": [False] * 7 + [True],
    "exclude": [[], [], [], ["bee"], ["c.*"]],
    "settle": ["0s", "0s", "1h"],
    "marker": [None] * 5 + ["_SUCCESS"],
}


class RandomMediaTree:
    """Writes class directories below `directory`. Files often have equal sizes, and sometimes equal bytes."""

    def __init__(self, directory, seed):
        self.root = directory / "raw"
        self._random = random.Random(seed)
        for _ in range(40):
            self._write_file()

    def change_files(self):
        """Apply a few changes, and return the sources and the settings of the next run."""
        changes = [self._write_file] * 4 + [self._delete_file, self._rename_file, self._touch_file]
        changes += [self._write_metadata, self._write_marker, self._move_directory, self._copy_file]
        for change in self._random.choices(changes, k=self._random.randrange(5)):
            change()
        directories = sorted(path for path in self.root.iterdir() if path.is_dir() and path.name != "_hidden")
        source_lists = [[self.root]] * 5 + [directories, directories[:1], [self.root / "*/*.jpg"]]
        source_lists += [[directories[-1], self.root], [self._choose_file()]]
        settings = {name: self._random.choice(values) for name, values in _SETTINGS.items()}
        return list(map(str, self._random.choice(source_lists))), settings | PERMISSIVE_SETTINGS

    def _choose_file(self):
        return self._random.choice(sorted(self.root.rglob("*.jpg")))

    def _choose_path(self, suffix):
        path = self.root / self._random.choice(_DIRECTORIES) / (self._random.choice(_STEMS) + suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _write_settled(self, path, content):
        write_bytes(path, content)
        if self._random.random() < 0.9:
            os.utime(path, (0, time.time() - 86_400))

    def _write_file(self):
        path = self._choose_path(self._random.choice(_SUFFIXES))
        content = str(self._random.random()).encode()[: self._random.randrange(4, 16)]
        if path.suffix != ".txt":  # Without a rule, ingestion checks only the first and last bytes.
            content = b"\xff\xd8" + content + b"\xff\xd9"
        self._write_settled(path, content)

    def _delete_file(self):
        self._random.choice(sorted(filter(os.path.isfile, self.root.rglob("*")))).unlink()

    def _rename_file(self):
        self._choose_file().rename(self._choose_path(".jpg"))

    def _copy_file(self):
        self._write_settled(self._choose_path(".jpg"), self._choose_file().read_bytes())

    def _touch_file(self):
        self._choose_file().touch()

    def _write_marker(self):
        self._random.choice([self.root, self._choose_file().parent]).joinpath("_SUCCESS").touch()

    def _write_metadata(self):
        names = [str(self._choose_file().relative_to(self.root)) for _ in range(4)]
        rows = [{"file_name": name, "score": self._random.randrange(2)} for name in sorted(set(names[1:]))]
        if self._random.random() < 0.5:
            rows[0]["mask_file_name"] = names[0]
        self._write_settled(self.root / "metadata.jsonl", encode_jsonl(rows))

    def _move_directory(self):
        directory = self._random.choice([self.root, self._choose_file().parent])
        new_path = directory.with_name(f"{directory.name}_{self._random.randrange(10**6)}")
        shutil.move(directory, new_path)
        if directory == self.root:
            self.root = new_path


def describe_plan(sources, dataset, executor, **settings):
    """Return all that later stages use of a plan, or the error that planning raises."""
    run_settings = Settings.load(sources=sources, dataset=dataset, dry_run=True, **settings)
    try:
        planned = Pipeline(run_settings, Store(dataset), executor, Observer()).plan()
    except ShardmillError as error:
        return {"error": (type(error), str(error))}
    plan, discovery = planned.plan, planned.discovery
    urls = [*plan.recorded, *(url for urls in planned.report.plan.values() for url in urls)]
    urls += [url.removesuffix(" onwards") for url in urls]
    return {
        "sets": [
            (shard_key, shard, shard.file.access_url, shard.csv_schema, decode_set_samples(shard))
            for shard_key, shard in plan.to_convert.items()
        ],
        "updated_records": list(plan.updated_records.items()),
        "to_prune": plan.to_prune,
        "classes": plan.classes,
        "actions": planned.report.plan,
        "ignored": planned.report.ignored,
        "deferred": list(discovery.deferred.items()),
        "shard_urls": sorted(discovery.shards),
        "scope": [(url, discovery.is_listed(url), discovery.is_missing(url)) for url in urls],
    }
