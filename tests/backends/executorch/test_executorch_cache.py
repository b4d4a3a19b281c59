"""The cache of exports."""

import os

from seatrial.backends.executorch.cache import Export, ExportCache

EXPORT = Export(program=bytes(range(256)) * 4, delegated={"linear": 1}, left={})


def test_an_export_comes_back_as_it_was_put(tmp_path):
    ExportCache(tmp_path / "new").put("key", EXPORT)
    assert ExportCache(tmp_path / "new").get("key") == EXPORT
    assert ExportCache(tmp_path / "new").get("other") is None


def test_a_damaged_export_is_a_miss(tmp_path):
    cache = ExportCache(tmp_path)
    cache.put("key", EXPORT)
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    for damaged in (b"", whole[:-1], whole[:500] + bytes([whole[500] ^ 1]) + whole[501:]):
        path.write_bytes(damaged)
        assert cache.get("key") is None


def test_the_least_recently_used_export_goes_first_and_other_files_stay(tmp_path):
    (tmp_path / "model.pte").write_bytes(bytes(9000))
    cache = ExportCache(tmp_path, limit_bytes=2500)
    for age, key in enumerate(("used", "unused")):
        cache.put(key, EXPORT)
        os.utime(tmp_path / f"{key}.export", (age, age))
    cache.get("used")
    cache.put("new", EXPORT)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pte", "new.export", "used.export"]


def test_a_folder_that_cannot_be_written_only_turns_the_cache_off(tmp_path):
    (tmp_path / "file").touch()
    cache = ExportCache(tmp_path / "file" / "exports")
    cache.put("key", EXPORT)
    assert cache.get("key") is None
