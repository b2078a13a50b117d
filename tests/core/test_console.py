import json
import logging

import pytest

from humscope.core.console import LOG_FORMAT_VARIABLE, Progress, handle_console_errors
from humscope.core.errors import Advice, UsageError

logger = logging.getLogger("humscope.test")


def log_and_fail(capsys):
    with pytest.raises(SystemExit) as exit_info, handle_console_errors():
        logger.info("epoch %d", 2, extra={"progress": Progress("gate", 2, 10, "epoch")})
        logger.warning("Taken as faults: %s. %s", "100% LIV", Advice.ASSIGN_ROLES)
        raise UsageError("has one class.", path="data", advice=Advice.LEARN_PROFILE)
    assert exit_info.value.code == 2
    return capsys.readouterr().err.splitlines()


def test_text_log_has_level_prefix_path_and_advice(capsys):
    assert log_and_fail(capsys) == [
        "epoch 2",
        f"Warning: Taken as faults: 100% LIV. {Advice.ASSIGN_ROLES}",
        f"Error: data: has one class. {Advice.LEARN_PROFILE}",
    ]


def test_json_log_separates_progress_path_and_advice(capsys, monkeypatch):
    monkeypatch.setenv(LOG_FORMAT_VARIABLE, "json")
    events = [{key: value for key, value in json.loads(line).items() if value} for line in log_and_fail(capsys)]
    progress = {"step": "gate", "completed": 2, "total": 10, "unit": "epoch"}
    assert events == [
        {"level": "info", "message": "epoch 2", "progress": progress},
        {"level": "warning", "message": "Taken as faults: 100% LIV.", "advice": "ASSIGN_ROLES"},
        {"level": "error", "message": "has one class.", "path": "data", "advice": "LEARN_PROFILE"},
    ]
