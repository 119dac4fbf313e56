"""Handles the requests of `proftail baseline`, SIGUSR1 and `--reset-baselines`."""

from collections.abc import Mapping
from typing import Any

from proftail.common.errors import UserError
from proftail.daemon.logs import log
from proftail.daemon.pipeline import Pipeline

MUTATING_ACTIONS = ("accept", "import")


def handle_request(pipeline: Pipeline, request: Mapping[str, Any], now: float) -> object:
    """Execute `request` and return its result. After a `UserError`, nothing has changed."""
    aggregator, action = pipeline.aggregator, request["action"]
    workload, kernel = request["workload"], request["kernel"]
    result: object = None
    try:
        if action == "list":
            return aggregator.list_baselines(workload, kernel)
        if action == "export":
            return aggregator.export_baselines(workload, kernel)
        if action == "import":
            result = aggregator.import_baselines(request["document"], workload, kernel)
        elif action == "accept":
            aggregator.accept_baselines(workload, kernel)
        else:
            raise UserError(f"unknown action {action!r}")
    except (LookupError, ValueError) as error:
        raise UserError(str(error)) from None
    pipeline.record_user_change(now)
    event = "references imported" if action == "import" else "baselines reset"
    log.info(event, workload=workload or "all", **({"kernel": kernel} if kernel else {}))
    return result


def reset_baselines(pipeline: Pipeline, workload: str | None, now: float) -> None:
    """Accept the baselines of `workload`, or of all workloads if it is None. An unknown workload is only logged."""
    try:
        handle_request(pipeline, {"action": "accept", "workload": workload, "kernel": None}, now)
    except UserError:
        log.warning("no baselines to reset: the workload is unknown", workload=workload)
