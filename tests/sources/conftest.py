import threading

import pytest

import edgecap
from edgecap.cli import main
from support.videos import photo, write_video


@pytest.fixture(scope="package")
def captioner():
    with edgecap.Captioner(backend="cpu", threads=2, unclear=False) as captioner:
        yield captioner


@pytest.fixture(scope="package")
def clip(tmp_path_factory):
    """A second of a cat, and then one of a cup of coffee."""
    return write_video(tmp_path_factory.mktemp("clip") / "clip.mp4", [photo("chelsea")] * 10 + [photo("coffee")] * 10)


@pytest.fixture
def caption(capsys):
    """Runs `edgecap caption`, and gives its status and the lines of its two outputs."""

    def run(*words):
        status = main(["caption", "--backend", "cpu", "--threads", "1", *map(str, words)])
        return status, *(text.splitlines() for text in capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    yield
    for thread in threading.enumerate():
        if thread.name.startswith("edgecap"):
            thread.join(20)
            assert not thread.is_alive()
