import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest
from helpers import (
    PROGRAMS,
    ROOT,
    encode,
    execute,
    flat,
    make_shards,
    pair,
    piped,
    run,
    save,
    succeed,
    torchrun,
    wait_until,
)
from programs.captioners import Sampler

import streamshards as ss
from streamshards.jobs.folder.folder import Folder

SIZES = [7, 0, 12, 5]


def caption(spec, out, model=None, **options):
    return ss.caption(
        spec, out, model=model or Sampler(), **{"batch_size": 2, "progress": False, **options}
    )


def arguments(spec, out, *more):
    return [
        "-m",
        "streamshards",
        "caption",
        spec,
        "--out",
        out,
        "--captioner=captioners:Sampler",
        "--batch-size=2",
        *more,
    ]


def files(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.parent.name != "ranks"  # those tell the time
    }


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def status(out):
    folder = Folder.existing(out)
    return folder.status(folder.names())


@pytest.fixture
def data(tmp_path):
    make_shards(tmp_path / "data", SIZES, bad={"2-3"})
    return tmp_path / "data"


@pytest.fixture
def unbroken(data, tmp_path):
    caption(data, tmp_path / "unbroken")
    return files(tmp_path / "unbroken")


def test_outputs_mirror_a_folder_and_finished_shards_are_passed_over(tmp_path):
    save(tmp_path / "data/7/107.tar", pair("./a", text="café"))
    save(tmp_path / "data/8/107.tar", [("b.png", encode(flat("red"), "PNG"))])
    summary = caption(
        tmp_path / "data", tmp_path / "out", lambda images, texts: texts, field="altogether"
    )
    assert (summary.done, summary.captions) == (2, 2)
    assert json.loads((tmp_path / "out/7/107.json").read_text()) == {
        "a": {"altogether": "café", "altogether_flags": ["copy"]}
    }
    assert json.loads((tmp_path / "out/8/107.json").read_text()) == {
        "b": {"altogether": "", "altogether_flags": ["empty"]}
    }
    assert (
        caption(
            tmp_path / "data", tmp_path / "out", lambda *_: 1 / 0, field="altogether"
        ).already_done
        == 2
    )
    with pytest.raises(ss.ConfigError, match="both be written to 107.json"):
        caption(f"{tmp_path}/data/{{7,8}}/107.tar", tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_the_seed_alone_decides_the_draws(data, unbroken, tmp_path):
    caption(piped(ss.list_shards(data))[::-1], tmp_path / "piped", workers=0)
    caption(data, tmp_path / "seeded", seed=1)
    assert (
        files(tmp_path / "piped")["2.json"]
        == unbroken["2.json"]
        != files(tmp_path / "seeded")["2.json"]
    )


def test_kills_and_signals_cost_a_batch_and_change_no_byte(data, unbroken, tmp_path):
    command = [sys.executable, *arguments(data, tmp_path / "out")]
    env = {**os.environ, "PYTHONPATH": str(PROGRAMS), "NOTES": str(tmp_path), "PAUSE": "0.3"}
    for stop, batches, code in [
        (signal.SIGKILL, 2, -9),
        (signal.SIGTERM, 4, 143),
        (signal.SIGKILL, 7, -9),
        (signal.SIGINT, 9, 130),
    ]:
        with subprocess.Popen(
            command,
            env=env,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as job:
            wait_until(lambda wanted=batches: len(lines(tmp_path / "batches")) >= wanted)
            job.send_signal(stop)
            assert "Traceback" not in job.communicate()[1]
        assert job.returncode == code
        assert all(
            content == unbroken[name]
            for name, content in files(tmp_path / "out").items()
            if name.endswith(".json")
        )
    result = succeed(command, env={"NOTES": str(tmp_path)})
    assert "images/s" in result.stderr and "shards" in result.stderr and "left" in result.stderr
    assert files(tmp_path / "out") == unbroken
    assert len(lines(tmp_path / "batches")) <= 13 + 4


def test_a_journal_cut_at_any_byte_resumes_rightly(tmp_path):
    (path,) = make_shards(tmp_path, [6])
    caption(path, tmp_path / "whole")

    class Failing(Sampler):
        settings = {"model": "Sampler"}  # noqa: RUF012

        def generate(self, inputs):
            return 1 / 0 if len(self.batches) == 2 else super().generate(inputs)

    with pytest.raises(ZeroDivisionError):
        caption(path, tmp_path / "begun", Failing())
    journal = ".streamshards/shards/0.journal"
    for cut in range(0, (tmp_path / "begun" / journal).stat().st_size, 7):
        out = shutil.copytree(tmp_path / "begun", tmp_path / f"cut{cut}")
        os.truncate(out / journal, cut)
        save(out / ".0.json.abc.tmp", b"{")
        caption(path, out)
        assert files(out) == files(tmp_path / "whole")


def test_a_full_disk_loses_nothing_finished(data, unbroken, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (470, 470))

    result = execute([sys.executable, *arguments(data, tmp_path / "out")], preexec_fn=limit)
    assert result.returncode == 1
    assert "Finished work is kept" in result.stderr and "Traceback" not in result.stderr
    caption(data, tmp_path / "out", model := Sampler())
    assert files(tmp_path / "out") == unbroken
    assert len(model.batches) <= 6


def test_a_broken_shard_is_listed_and_never_done(data, unbroken, tmp_path):
    whole = (data / "0.tar").read_bytes()
    os.truncate(data / "0.tar", 10_000)
    with pytest.raises(ss.CaptionError, match="0.tar: the shard is cut") as caught:
        caption(data, tmp_path / "out")
    assert caught.value.summary.done == 3
    found = status(tmp_path / "out")
    assert (found["done"], list(found["failed"]), found["captions"]) == (3, ["0"], 16)
    assert [reason[:12] for reason in found["skipped"]] == ["decode_image"]
    (data / "0.tar").write_bytes(whole)
    caption(data, tmp_path / "out")
    assert files(tmp_path / "out") == unbroken


def test_other_settings_and_other_shards_are_refused(data, tmp_path):
    out = tmp_path / "out"
    caption(data, out)
    before = files(out)
    with pytest.raises(ss.ConfigError, match="seed was 0, now 1.*--overwrite"):
        caption(data, out, seed=1)
    (other,) = make_shards(tmp_path / "other", [2])
    with pytest.raises(ss.ConfigError, match="another shard"):
        caption(other, out)
    assert caption(shutil.copytree(data, tmp_path / "moved"), out).already_done == 4
    assert files(out) == before
    assert caption(data, out, seed=1, overwrite=True, rank=0, world_size=2).done == 2
    assert status(out)["remaining"] == 2
    assert caption(data, out, seed=1, overwrite=True).done == 2
    assert caption(other, out, seed=1, overwrite=True).captions == 2


def test_a_model_that_does_not_load_claims_no_folder(data, tmp_path):
    with pytest.raises(ss.ConfigError, match="does not load"):
        ss.caption(data, tmp_path / "out", model=str(data))
    assert not (tmp_path / "out").exists()


def test_a_batch_that_runs_out_of_memory_is_halved(data, tmp_path):
    summary = caption(
        data / "0.tar", tmp_path / "out", model := Sampler(largest_batch=2), batch_size=7
    )
    assert (summary.captions, [len(batch) for batch in model.batches]) == (7, [1, 2, 2, 2])
    with pytest.raises(ss.StreamShardsError, match="out of memory on the single image"):
        caption(data, tmp_path / "none", Sampler(largest_batch=0))


def test_an_image_that_the_model_refuses_is_skipped_alone(tmp_path):
    path = save(tmp_path / "x.tar", [("wide.jpg", encode(flat("red", size=(600, 2)))), *pair("b")])
    assert caption(path, tmp_path / "out").captions == 1
    assert status(tmp_path / "out")["skipped"] == {
        "prepare: ValueError: too wide for this model": 1
    }
    with pytest.raises(ss.StreamShardsError, match="must return 2 strings"):
        caption(path, tmp_path / "short", lambda images, texts: ["one"])


def test_no_secret_reaches_the_folder(server, data, tmp_path):
    good = server.add("0.tar", (data / "0.tar").read_bytes())
    with pytest.raises(ss.CaptionError) as caught:
        caption(
            [f"{url}?token=SECRET123" for url in (good, good.replace("0.tar", "1.tar"))],
            tmp_path / "out",
        )
    assert "0.json" in files(tmp_path / "out")
    assert "SECRET123" not in f"{files(tmp_path / 'out')} {caught.value}"


def test_slurm_tasks_in_an_array(data, unbroken, tmp_path, monkeypatch):
    array = {"MIN": 10, "MAX": 15, "STEP": 5, "COUNT": 2}
    for element, task in [(10, 0), (15, 1), (15, 0), (10, 1)]:
        variables = {
            f"ARRAY_TASK_{name}": value for name, value in {**array, "ID": element}.items()
        }
        for name, value in {**variables, "PROCID": task, "NTASKS": 2}.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        assert caption(data, tmp_path / "out").done == 1
    assert files(tmp_path / "out") == unbroken
    monkeypatch.setenv("SLURM_ARRAY_TASK_STEP", "1")
    with pytest.raises(ss.ConfigError, match="evenly spaced"):
        caption(data, tmp_path / "out")


@pytest.mark.slow
def test_torchrun_with_a_killed_worker_then_fewer_ranks(data, unbroken, tmp_path):
    env = {"NOTES": str(tmp_path), "DIE_ON": "2-8"}
    assert execute(torchrun(3, *arguments(data, tmp_path / "out")), env=env).returncode
    assert len(lines(tmp_path / "deaths")) == 1
    succeed(torchrun(2, *arguments(data, tmp_path / "out")), env=env)
    assert files(tmp_path / "out") == unbroken


@pytest.mark.slow
def test_under_torchrun_a_broken_shard_stops_no_other_rank(data, tmp_path):
    save(data / "1.tar", b"junk")
    result = execute(torchrun(2, *arguments(data, tmp_path / "out")), env={"PAUSE": "0.7"})
    assert result.returncode and "1 shards failed" in result.stderr
    assert status(tmp_path / "out")["done"] == 3


def run_on_ray(data, tmp_path, command=None, **variables):
    from ray._private.accelerators import get_all_accelerator_resource_names

    # Ray asks cloud metadata servers who it is unless it finds this file, even with statistics off.
    save(tmp_path / "home/ray_bootstrap_config.yaml", b"provider: {type: local}\n")
    no_probing = dict.fromkeys(get_all_accelerator_resource_names(), 0)
    with tempfile.TemporaryDirectory() as short_path:
        env = {
            "HOME": str(tmp_path / "home"),
            "RAY_ADDRESS": "local",
            "RAY_TMPDIR": short_path,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps it on 127.0.0.1
            "RAY_OVERRIDE_RESOURCES": json.dumps({**no_probing, "CPU": 2}),
            "NOTES": str(tmp_path),
            **variables,
        }
        command = command or arguments(data, tmp_path / "out")
        return execute([sys.executable, *command, "--engine=ray", "--actors=2"], env=env)


@pytest.mark.slow
def test_ray_actors_caption_through_a_server_into_a_store(data, tmp_path, chat, bucket):
    command = ["-m", "streamshards", "caption", data, "--out", bucket, "--model=m"]
    result = run_on_ray(data, tmp_path, [*command, "--server", chat.url])
    assert result.returncode == 0, result.stderr[-4000:]
    assert (status(bucket)["captions"], len(chat.requests)) == (23, 23)
    assert {rank["actor"] for rank in status(bucket)["ranks"]} <= {1, 2}


@pytest.mark.slow
def test_ray_does_both_phases_of_a_shuffled_export(data, tmp_path):
    command = ["-m", "streamshards", "export", data, "--shuffle", "--shard-samples=5", "--out"]
    result = run_on_ray(data, tmp_path, [*command, tmp_path / "out"])
    assert result.returncode == 0 and "not finished" not in result.stderr, result.stderr[-4000:]
    ss.export(ss.shards(data), tmp_path / "local", shuffle=True, shard_samples=5)
    assert files(tmp_path / "out") == files(tmp_path / "local")


@pytest.mark.slow
def test_ray_hashes_and_groups(data, tmp_path):
    command = ["-m", "streamshards", "dedup", data, "--out", tmp_path / "out"]
    result = run_on_ray(data, tmp_path, command)
    assert result.returncode == 0 and "not finished" not in result.stderr, result.stderr[-4000:]
    ss.dedup(ss.shards(data), tmp_path / "local")
    assert files(tmp_path / "out") == files(tmp_path / "local") != {}


def test_ray_redoes_a_dead_actors_shard(data, unbroken, tmp_path):
    result = run_on_ray(data, tmp_path, DIE_ON="2-8")
    assert result.returncode == 0, result.stderr[-4000:]
    assert files(tmp_path / "out") == unbroken
    assert len(lines(tmp_path / "deaths")) >= 1
    # The job may end before the dead actor's successor has loaded.
    loads = lines(tmp_path / "loads")
    assert len(loads) == len(set(loads)) in (2, 3)
    assert len(lines(tmp_path / "batches")) == 13


@pytest.mark.slow
def test_ray_gives_a_shard_up_after_four_real_deaths(data, tmp_path):
    result = run_on_ray(data, tmp_path, ALWAYS_DIE_ON="2-8")
    assert result.returncode == 1 and "4 actors died on it" in result.stderr
    assert len(lines(tmp_path / "deaths")) == 4
    assert status(tmp_path / "out")["done"] == 3


def test_join(data, unbroken, tmp_path):
    out = tmp_path / "unbroken"
    for spec in (data, piped(ss.list_shards(data))):
        with ss.shards(spec).shuffle(5).join(out).loader(on_error="skip") as loader:
            assert all(sample["caption"].startswith(sample["__key__"]) for sample in loader)
        assert (loader.stats()["delivered"], [skip.key for skip in loader.skipped]) == (23, ["2-3"])
    os.remove(out / "0.json")
    with pytest.raises(ss.SampleError, match="there is no .*0.json"):
        run(ss.shards(data).join(out))


def test_join_never_takes_the_file_of_a_namesake(tmp_path):
    save(tmp_path / "data/0.tar", pair("a", text="top"))
    save(tmp_path / "data/sub/0.tar", pair("a", text="below"))
    caption(tmp_path / "data", tmp_path / "out", lambda images, texts: texts)
    joined = ss.shards(tmp_path / "data").join(tmp_path / "out")
    assert [sample["caption"] for sample in joined] == ["top", "below"]
    os.remove(tmp_path / "out/sub/0.json")
    assert [sample["caption"] for sample in run(joined, on_error="skip")] == ["top"]


def test_a_folder_of_format_1_goes_on(tmp_path):
    out = shutil.copytree(ROOT / "tests/golden/captions-v1", tmp_path / "out")
    assert (status(out)["done"], status(out)["begun"]) == (1, 1)
    summary = caption(ROOT / "tests/golden/shards", out, model := Sampler())
    assert (summary.already_done, summary.captions, model.batches) == (1, 3, [["1-2"]])
