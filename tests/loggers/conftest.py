import os
import socket

import pytest

os.environ.update(
    WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true"
)


@pytest.fixture(autouse=True)
def _local(tmp_path, monkeypatch):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these tests with make test-loggers"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
