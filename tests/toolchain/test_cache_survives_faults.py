import errno
import os
import stat
import warnings

import pytest

from compiler.records.errors import CompilerWarning, OptionError
from compiler.toolchain import cache


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPILER_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def key(request):
    return cache.key(request.node.name)


def test_files_and_decisions_come_back(key):
    assert cache.get_file(key, ".so") is None
    path = cache.put_file(key, ".so", b"code")
    assert cache.get_file(key, ".so") == path and path.read_bytes() == b"code"
    assert cache.remember(key, lambda: {"padded": False}) == ({"padded": False}, False)
    assert cache.remember(key, lambda: 1 / 0) == ({"padded": False}, True)


def test_stored_format_is_version_one():
    """If this fails, the layout has changed: raise FORMAT, so that old entries are not misread."""
    path = cache.put_file("abc", ".json", b"[1]")
    assert path.relative_to(cache.root()).as_posix() == f"v1-user{os.getuid()}/a/abc.json"
    assert path.with_name("abc.json.sha256").read_text() == "5cf826a53ef4d390165994235db1044dcd082264"


@pytest.mark.parametrize("changed", ["cpu_features", "torch", "package"])
def test_key_has_the_cpu_and_the_versions(changed, monkeypatch):
    before = cache.key("same")
    monkeypatch.setattr(cache, "_environment", cache._environment.__wrapped__)
    assert cache.key("same") == before
    if changed == "cpu_features":
        monkeypatch.setattr(cache, "cpu_features", lambda: {"sse2"})
    elif changed == "torch":
        monkeypatch.setattr(cache.torch, "__version__", "9.9")
    else:
        monkeypatch.setattr(cache.importlib.metadata, "version", lambda name: "9.9")
    assert cache.key("same") != before


@pytest.mark.parametrize("damage", [b"", b"cod", b"c0de", None])
@pytest.mark.parametrize("suffix", ["", ".sha256"])
def test_corrupt_entry_is_a_miss_and_is_replaced(key, damage, suffix):
    path = cache.put_file(key, ".so", b"code")
    victim = path.with_name(path.name + suffix)
    victim.unlink() if damage is None else victim.write_bytes(damage)
    assert cache.get_file(key, ".so") is None
    cache.put_file(key, ".so", b"code")
    assert cache.get_file(key, ".so").read_bytes() == b"code"


@pytest.mark.parametrize("renames_before_the_kill", [0, 1])
def test_kill_in_mid_write_leaves_a_miss(key, renames_before_the_kill):
    def writer():
        replace, left = os.replace, iter(range(renames_before_the_kill, -1, -1))
        os.replace = lambda *paths: replace(*paths) if next(left) else os.kill(os.getpid(), 9)
        cache.put_file(key, ".so", b"code")

    assert os.WIFSIGNALED(os.waitpid(fork(writer), 0)[1])
    assert cache.get_file(key, ".so") is None
    assert cache.put_file(key, ".so", b"code").read_bytes() == b"code"


def test_processes_writing_at_once_never_read_a_mixture(key):
    def writer(letter):
        for _ in range(100):
            cache.put_json(key, letter * 50_000)
            assert cache.get_json(key) in (None, "a" * 50_000, "b" * 50_000)

    children = [fork(lambda letter=letter: writer(letter)) for letter in "ab"]
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_full_or_read_only_folder_warns_once_and_still_serves(key, code, monkeypatch):
    old = cache.put_file(cache.key("old"), ".so", b"old")
    replace = os.replace

    def refuse_inside_the_cache(source, target):
        if str(target).startswith(str(cache.root())):
            raise OSError(code, os.strerror(code))
        replace(source, target)

    monkeypatch.setattr(os, "replace", refuse_inside_the_cache)
    with pytest.warns(CompilerWarning, match=os.strerror(code)) as caught:
        path = cache.put_file(key, ".so", b"new")
        cache.put_json(key, 1)
    assert len(caught) == 1
    assert path.read_bytes() == b"new" and cache.get_file(key, ".so") == path and cache.get_json(key) == 1
    assert cache.get_file(cache.key("old"), ".so") == old
    assert not list(cache.root().rglob("*.partial"))


def test_folder_that_cannot_be_made_is_survived(key, tmp_path, monkeypatch):
    (tmp_path / "file").write_text("")
    monkeypatch.setenv("COMPILER_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(CompilerWarning, match="COMPILER_CACHE_DIR"):
        assert cache.put_file(key, ".so", b"code").read_bytes() == b"code"


def test_entries_are_private_and_a_shared_folder_is_not_trusted(key):
    path = cache.put_file(key, ".so", b"code")
    for place in (path, path.parent, cache.folder()):
        assert stat.S_IMODE(place.stat().st_mode) & 0o077 == 0
    cache.folder().chmod(0o777)
    assert cache.get_file(key, ".so") is None
    with pytest.warns(CompilerWarning, match="other users"):
        assert cache.root() not in cache.put_file(key, ".so", b"code").parents


def test_size_is_bounded_and_what_is_used_stays(key, monkeypatch):
    monkeypatch.setenv("COMPILER_CACHE_MAX_MB", "1")
    cache.put_file(key, ".so", b"in use")
    for number in range(300):
        os.utime(cache.put_file(cache.key(number), ".so", bytes(12_000)), (number, number))
        assert cache.get_file(key, ".so")
    assert 2**19 < cache.size_bytes() <= 2**20


def test_bad_limit_is_named(key, monkeypatch):
    monkeypatch.setenv("COMPILER_CACHE_MAX_MB", "lots")
    with pytest.raises(OptionError, match=r"COMPILER_CACHE_MAX_MB.*'lots'"):
        cache.put_file(key, ".so", b"code")


def fork(work):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        status = 1
        try:
            work()
            status = 0
        finally:
            os._exit(status)
    return child
