"""Write the commits of a Delta log that `deltalake` cannot."""

import json

from tests.support.shards import write_bytes


def write_log(table_path, version, *actions):
    write_bytes(table_path / f"_delta_log/{version:020}.json", "\n".join(map(json.dumps, actions)).encode())
