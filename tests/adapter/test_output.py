"""Whatever is written where, and whenever it is stopped, nobody's work is lost."""

import errno
import json
import os
import shutil
import stat
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

import lorakit
from lorakit import RunError, UserError
from lorakit.system import disk
from lorakit.training import run
from tests.runs import NAMES, assert_same_weights, snapshot

SAME = {"tokens": {"add": NAMES}}
OTHER = {"overwrite": True, "lora": {"rank": 2}, "train": {"max_steps": 1}}
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def done(work, trained):
    """A workspace whose output is a finished run."""
    shutil.copytree(trained.output, work.output)
    return work


def as_released(folder, **fields):
    """Rewrites a manifest as format version 1 had it."""
    content = json.loads((folder / "lorakit.json").read_bytes())
    content |= {"format_version": 1, "card_checksum": content.pop("checksums").get("README.md"), **fields}
    del content["made_by"]
    (folder / "lorakit.json").write_text(json.dumps(content))


def test_the_result_holds_no_state_of_the_trainer(trained):
    names = {"README.md", "lorakit.json", "adapter_config.json", "tokenizer.json", "tokenizer_config.json"}
    assert {path.name for path in trained.output.iterdir()} == {*names, WEIGHTS, "run", ".gitignore"}


@pytest.mark.parametrize("released", [False, True])
def test_no_export_replaces_a_checkpoint_or_a_shared_copy(done, trained, released):
    copy = Path(lorakit.share(trained.output, output=done.folder / "copy").output)
    loose = shutil.copytree(done.output / "run/checkpoint-4", done.folder / "loose")
    for folder in (copy, loose) * released:
        as_released(folder)
    before = snapshot(done.folder)
    for output in (
        copy,
        loose,
        *(done.output / "run" / name for name in ("", "checkpoint-4", "checkpoint-9")),
    ):
        for overwrite in (False, True):
            with pytest.raises(UserError, match=r"never replaces\. Choose another --output\.$"):
                lorakit.merge(trained.output, output=output, overwrite=overwrite)
        with pytest.raises(UserError, match="never replaces"):
            lorakit.mix([trained.output], output=output, overwrite=True)
    with pytest.raises(UserError, match="never replaces"):
        done.fit("out/run/checkpoint-4", **OTHER)
    assert snapshot(done.folder) == before
    lorakit.share(trained.output, output=copy, overwrite=True)


@pytest.mark.parametrize(("released", "kept_as"), [(False, "Modelfile"), (True, "Modelfile.bak")])
def test_an_edited_modelfile_survives(trained, tmp_path, capsys, released, kept_as):
    lorakit.merge(trained.output, output=tmp_path, format="gguf")
    if released:
        as_released(tmp_path, data_fingerprint="0")
    (tmp_path / "Modelfile").write_text("mine")
    os.utime(tmp_path / "lorakit.json", (0, (tmp_path / "model.gguf").stat().st_mtime + 0.001))
    os.utime(tmp_path / "Modelfile", (0, 2**31))
    lorakit.merge(trained.output, output=tmp_path, format="gguf", dtype="fp16", overwrite=True)
    assert (tmp_path / kept_as).read_text() == "mine" and "Modelfile was" in capsys.readouterr().err
    assert not (tmp_path / "model.gguf.bak").exists()


def test_what_was_added_or_edited_survives_another_run(done):
    places = {
        "run/tensorboard/notes.txt": "run/tensorboard/notes.txt",
        "run/checkpoint-4/notes.txt": "run/checkpoint-4.bak/notes.txt",
        "run/checkpoint-4-merged/model.safetensors": "run/checkpoint-4-merged/model.safetensors",
        "adapter_config.json": "adapter_config.json.bak",
    }
    for name in (*places, "run/tensorboard/events.out.tfevents.1"):
        (done.output / name).parent.mkdir(exist_ok=True)
        (done.output / name).write_text(name)
    done.fit(**OTHER)
    assert {name: (done.output / place).read_text() for name, place in places.items()} == {
        n: n for n in places
    }
    assert disk.files_in(done.output / "run/tensorboard") == ["notes.txt"]
    assert disk.files_in(done.output / "run/checkpoint-4.bak") == ["notes.txt"]
    assert lorakit.load(done.output)[0].peft_config["default"].r == 2


def cut(path):
    os.truncate(path, 20)


def flip_a_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (WEIGHTS, cut),
        (WEIGHTS, os.unlink),
        (WEIGHTS, flip_a_bit),
        ("tokenizer.json", cut),
        ("lorakit.json", cut),
    ],
)
def test_a_damaged_result_is_rebuilt(done, trained, capsys, name, damage):
    damage(done.output / name)
    assert done.fit(**SAME).eval_loss == trained.result.eval_loss
    assert f"{name} is missing or damaged, so it is rebuilt" in capsys.readouterr().err
    assert_same_weights(done.output, trained.output)
    assert lorakit.evaluate(done.output).loss == pytest.approx(trained.result.eval_loss, abs=1e-5)


def test_a_damaged_result_without_a_checkpoint_needs_overwrite(done):
    shutil.rmtree(done.output / "run")
    old = (done.output / WEIGHTS).read_bytes()
    cut(done.output / "lorakit.json")
    with pytest.raises(UserError, match=r"lorakit\.json is missing or damaged.*--overwrite"):
        done.fit(**SAME)
    done.fit(overwrite=True, train={"method": "full", "max_steps": 1})
    assert not (done.output / "adapter_config.json").exists()
    assert (done.output / f"{WEIGHTS}.bak").read_bytes() == old


def test_cut_weights_of_the_released_format_are_seen(done, trained):
    as_released(done.output)
    cut(done.output / WEIGHTS)
    done.fit(**SAME)
    assert_same_weights(done.output, trained.output)


def test_the_datas_own_folder_can_be_the_output(work):
    (work.folder / "d").mkdir()
    settings = {"data": {"train": work.data.rename(work.folder / "d/data.txt").parent}}
    work.fit("d", **settings, train={"max_steps": 1})
    assert work.fit("d", **settings, train={"max_steps": 2}).steps == 2


def test_a_chats_own_folder_can_be_the_output(tiny, tmp_path):
    (tmp_path / "chat.txt").write_text("4/17/25, 9:05 PM - Ann: hi\n4/17/25, 9:06 PM - Bo: hello\n")
    settings = {"model": {"name": tiny}, "output": tmp_path, "report": {"sample_tokens": 0}}
    before = lorakit.preview(tmp_path, **settings)
    lorakit.fit(tmp_path, train={"max_steps": 1}, **settings)
    assert lorakit.preview(tmp_path, **settings) == before


def test_a_run_that_was_stopped_just_after_publishing_gets_its_own_checkpoints(done):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run, "_take_over", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        done.fit(**OTHER)
    seconds = json.loads((done.output / "lorakit.json").read_bytes())["run"]["result"]["tokens_per_second"]
    assert done.fit(**OTHER | {"overwrite": False}).tokens_per_second == seconds
    assert done.fit(**OTHER).tokens_per_second == seconds, "it is not trained again"
    assert_same_weights(done.output, done.output / "run/checkpoint-1")
    assert not (done.output / "run.new").exists() and not (done.output / "run/checkpoint-4").exists()


def test_share_takes_the_lock_and_clears_what_a_killed_one_left(trained, tmp_path):
    (tmp_path / ".lorakit-staging").mkdir()
    (tmp_path / ".lorakit-staging/README.md").touch()
    with FileLock(tmp_path / ".lorakit-lock"), pytest.raises(UserError, match="Another lorakit process"):
        lorakit.share(trained.output, output=tmp_path)
    lorakit.share(trained.output, output=tmp_path)
    assert not list(tmp_path.glob(".*"))


@contextmanager
def file_size_limit(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("format", ["hf", "gguf"])
def test_an_export_without_room_says_so_and_leaves_nothing(trained, tmp_path, capsys, format):
    with pytest.raises(RunError, match="is full, or allows no file this large"), file_size_limit(100_000):
        lorakit.merge(trained.output, output=tmp_path / "new", format=format)
    assert not list(tmp_path.iterdir())


def test_init_on_a_full_disk_leaves_the_old_recipe_and_no_other_file(work, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = snapshot(work.folder)
    monkeypatch.setattr(os, "fsync", full)
    for output in (work.recipe, work.folder / "new.yaml"):
        with pytest.raises(UserError, match="No space left"):
            lorakit.init(work.data, output=output, overwrite=True)
    assert snapshot(work.folder) == before


@pytest.mark.skipif(sys.platform == "win32", reason="has no modes, and cannot sync a folder")
def test_files_get_the_usual_mode_and_reach_the_disk_before_their_names(trained, tmp_path, monkeypatch):
    synced, unsynced_folders, fsync, replace = set(), set(), os.fsync, os.replace

    def syncing(descriptor):
        synced.add(inode := os.fstat(descriptor).st_ino)
        unsynced_folders.discard(inode)
        fsync(descriptor)

    def renaming(source, target):
        assert source.stat().st_ino in synced
        replace(source, target)
        unsynced_folders.add(target.parent.stat().st_ino)

    monkeypatch.setattr(os, "fsync", syncing)
    monkeypatch.setattr(os, "replace", renaming)
    merged = Path(lorakit.merge(trained.output, output=tmp_path / "merged").output)
    assert synced and not unsynced_folders
    (tmp_path / "usual").touch()
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (*merged.iterdir(), tmp_path / "usual")}
    assert len(modes) == 1


def test_a_tokenizer_with_several_chat_templates_goes_through_every_command(work, tiny, tokenizer):
    base = shutil.copytree(tiny, work.folder / "base")
    tokenizer.chat_template = {"default": "{{ messages[0].content }}", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(base)
    work.fit(model={"name": base}, train={"max_steps": 2, "save_steps": 1, "keep_checkpoints": 1})
    for folder in (work.output, lorakit.share(lorakit.merge(work.output).output).output):
        assert Path(folder, "additional_chat_templates/tool_use.jinja").read_text() == "{{ tools }}"
    work.fit(**OTHER)
    assert not list(work.output.rglob("additional_chat_templates")) and not list(work.output.rglob("*.bak"))


def test_macos_is_asked_to_empty_the_drives_cache(tmp_path, monkeypatch):
    fcntl, asked = pytest.importorskip("fcntl"), []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", lambda _, request: asked.append(request))
        disk.write_whole(tmp_path / "a", "text")
    assert asked == [51, 51]  # The file, and its folder.
