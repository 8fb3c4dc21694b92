"""Weights & Biases and MLflow, read back from the files that the real packages write."""

import json
import struct
import subprocess
import sys

import mlflow
import numpy as np
import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

import jaxrl
from jaxrl.cli import main
from jaxrl.training import MLflow, WeightsAndBiases
from tests.saving.small_run import train


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow') / 'runs.db'}"


def records(file):
    """A .wandb file is a LevelDB log: after a header, blocks of 32 KiB that hold pieces of records."""
    content, place, pieces = file.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if (left := -place % 2**15) and left < 7:
            place += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, place)
        pieces, place = pieces + content[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def wandb_runs(folder):
    """The ids, config, rows and exit codes in a folder, over all of its offline runs."""
    wandb.teardown()

    def table(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    found = [record for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")) for record in records(file)]
    return (
        {record.run.run_id for record in found if record.HasField("run")},
        table(item for record in found for item in record.config.update),
        [table(record.history.item) for record in found if record.HasField("history")],
        [record.exit.exit_code for record in found if record.HasField("exit")],
    )


def mlflow_runs(uri, experiment):
    client = mlflow.MlflowClient(uri)
    return client, client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def fail(report):
    raise ZeroDivisionError


def test_wandb_gets_each_row_and_a_resume_continues_the_run(tmp_path):
    out = tmp_path / "run"
    for steps in (60, 100):
        history = train(out, steps=steps, loggers=[WeightsAndBiases(out, project="p", config={"mine": 1})]).history
        ids, config, rows, exits = wandb_runs(out)
    assert (len(ids), exits) == (1, [0, 0])
    assert (config["algorithm"], config["steps"], config["hidden"]) == ("dqn", 100, [4])
    np.testing.assert_allclose([(row["_step"], row["loss"]) for row in rows], np.c_[history["step"], history["loss"]])


def test_mlflow_gets_each_row_and_a_resume_continues_the_run(tmp_path, uri):
    out = tmp_path / "run"
    for steps in (60, 100):
        logger = MLflow(out, experiment="resumed", name="first", tracking_uri=uri)
        history = train(out, steps=steps, loggers=[logger]).history
    client, (run,) = mlflow_runs(uri, "resumed")
    assert (run.info.run_name, run.info.status, run.data.params["algorithm"]) == ("first", "FINISHED", "dqn")
    assert (run.data.params["steps"], run.data.tags["resumed.steps"]) == ("60", "100")
    logged = sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, "loss"))
    np.testing.assert_allclose(logged, np.c_[history["step"], history["loss"]])

    train(out, steps=120, loggers=[MLflow(out, experiment="moved", tracking_uri=uri)])
    assert mlflow_runs(uri, "moved")[1][0].data.params["steps"] == "120"


def test_an_error_marks_the_runs_as_failed(tmp_path, uri):
    with pytest.raises(ZeroDivisionError):
        train(None, callbacks=[fail], loggers=[WeightsAndBiases(), MLflow(experiment="failed", tracking_uri=uri)])
    assert mlflow_runs(uri, "failed")[1][0].info.status == "FAILED"
    assert wandb_runs(tmp_path)[3] == [1]


def test_a_run_that_diverges_is_marked_as_failed(uri):
    env = jaxrl.make("CartPole-v1", gravity=3e38)
    with pytest.raises(jaxrl.TrainingError):
        train(None, env=env, loggers=[MLflow(experiment="diverged", tracking_uri=uri)])
    assert mlflow_runs(uri, "diverged")[1][0].info.status == "FAILED"


def test_mlflow_takes_names_that_it_would_refuse(uri):
    logger = MLflow(experiment="names", tracking_uri=uri)
    logger.open({"task_settings": {"mass (kg)": 2}}, 0)
    logger.log(2**33, {"info/cost [$]": 1.5})
    logger.close()
    data = mlflow_runs(uri, "names")[1][0].data
    assert (data.params, data.metrics) == ({"task_settings.mass _kg_": "2"}, {"info/cost ___": 1.5})


def test_mlflow_takes_names_that_look_like_paths_or_are_long(uri):
    names = {"/cost": "_/cost", "cost/": "cost/_", "a//b": "a/_/b", "../up": "_../up", "a/./b": "a/_./b", "": "_"}
    long = ["x" * 300 + ending for ending in "ab"]
    logger = MLflow(experiment="paths", tracking_uri=uri)
    logger.open(dict.fromkeys([*names, *long], 1), 0)
    logger.log(1, dict.fromkeys([*names, *long], 1.0))
    logger.close()
    data = mlflow_runs(uri, "paths")[1][0].data
    for keys in (data.params.keys() - {"versions"}, data.metrics.keys()):
        assert {key for key in keys if not key.startswith("xxx")} == set(names.values())
        assert len(keys) == len(names) + len(long)


STARTING = """
import sys
from jaxrl.training import MLflow
import mlflow.store.tracking.sqlalchemy_store
logger = MLflow(experiment="together")
print("ready", flush=True)
sys.stdin.read()
logger.open({}, 0)
logger.close()
"""


def test_mlflow_runs_that_start_together_share_a_new_database_and_experiment(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    runs = [subprocess.Popen([sys.executable, "-c", STARTING], **pipes) for _ in range(2)]
    assert [run.stdout.readline() for run in runs] == [b"ready\n"] * 2
    for run in runs:
        run.stdin.close()
        run.stdout.close()
    assert [run.wait(120) for run in runs] == [0, 0]
    assert [run.info.status for run in mlflow_runs(f"sqlite:///{tmp_path}/mlflow.db", "together")[1]] == [
        "FINISHED"
    ] * 2


def test_mlflow_joins_an_experiment_that_another_machine_has_just_made(uri, monkeypatch):
    create = mlflow.MlflowClient.create_experiment
    monkeypatch.setattr(mlflow.MlflowClient, "create_experiment", lambda *given: [create(*given) for _ in range(2)])
    logger = MLflow(experiment="overtaken", tracking_uri=uri)
    logger.open({}, 0)
    logger.close()
    assert len(mlflow_runs(uri, "overtaken")[1]) == 1


def test_the_command_logs_to_both(tmp_path, uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "command")
    flags = "--hidden 4 --warmup-steps 10 --num-envs 1 --steps 40 --log-every 20 --eval-episodes 1 --out a"
    assert main(f"train dqn CartPole-v1 {flags} --wandb --mlflow".split()) == 0
    client, (run,) = mlflow_runs(uri, "command")
    steps = jaxrl.load(tmp_path / "a").history["step"].tolist()
    assert [each.step for each in client.get_metric_history(run.info.run_id, "epsilon")] == steps
    assert [row["_step"] for row in wandb_runs(tmp_path / "a")[2]] == steps
