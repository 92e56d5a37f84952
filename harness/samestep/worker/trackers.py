"""Lets experiment trackers work without their servers, which a checked command cannot reach and would wait for."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import tempfile
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from samestep.records import changes
from samestep.virtual.core import patching
from samestep.worker.hooks import around

_NOTE = "Nothing was sent to an experiment tracker, and the command went on as though it had been."
#: The libraries' own switches. A script's arguments outrank them, so `_trackers` overrides those as well.
_SWITCHES = {
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "COMET_AUTO_LOG_DISABLE": "true",
    "COMET_START_ONLINE": "false",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "DVC_STUDIO_OFFLINE": "true",
    "DVC_NO_ANALYTICS": "true",
    "DVC_EXP_AUTO_PUSH": "false",
}


def install() -> None:
    """Make this process's trackers succeed without sending anything."""
    _set_switches()
    for module, functions in _trackers().items():
        patching.after_import(module, functools.partial(_override_all, functions))
    patching.after_import("mlflow.store.tracking.file_store", _make_up_mlflow_ids)
    patching.after_import("mlflow.tracking._tracking_service.client", _make_up_mlflow_names)
    patching.after_import("clearml.task", _report_from_threads)


def _set_switches() -> None:
    os.environ.update(_SWITCHES)
    for name in ("SPACE_ID", "SERVER_URL", "DATASET_ID", "BUCKET_ID", "WEBHOOK_URL"):
        os.environ.pop(f"TRACKIO_{name}", None)


def _trackers() -> dict[str, dict[str, dict[str, Any] | None]]:
    """By module and function, the arguments that keep a tracker local, or None if the call is to be skipped."""
    # Each process has its own stores, since ranks that fill a new one at once get in each other's way.
    local = f"{os.environ.get('TMPDIR') or tempfile.gettempdir()}/trackers-{os.getpid()}"
    mlflow = {"store_uri": f"file://{local}/mlflow"}
    remote = dict.fromkeys(("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url"))
    return {
        "wandb": {"init": {"mode": "disabled"}, "login": None},
        "mlflow.tracking._tracking_service.registry": {"TrackingStoreRegistry.get_store": mlflow},
        "mlflow.tracking._model_registry.registry": {"ModelRegistryStoreRegistry.get_store": mlflow},
        "mlflow.store.tracking.file_store": {"FileStore.create_experiment": {"artifact_location": None}},
        "dvclive.live": {"Live.__init__": {}},
        "comet_ml": {"start": {"online": False}, "Experiment.__init__": {"disabled": True}, "login": None},
        "neptune": {
            "Run.__init__": {"mode": "debug", "with_id": None},
            **{f"{kind}.__init__": {"mode": "debug"} for kind in ("Model", "ModelVersion", "Project")},
        },
        "neptune_scale": {"Run.__init__": {"mode": "disabled"}},
        "clearml": {"Task.init": {}},
        "clearml.utilities.check_updates": {"CheckPackageUpdates.check_new_package_available": None},
        "swanlab": {"init": {"mode": "disabled"}, "login": None},
        # These two have no switch. They stay local unless they are given a server.
        "trackio": {"init": remote, "sync": None, "freeze": None},
        "aim": {"Run.__init__": {"repo": f"{local}/aim", "run_hash": None}},
    }


def _override_all(functions: dict[str, dict[str, Any] | None], module: ModuleType) -> None:
    for dotted, forced in functions.items():
        *owners, name = dotted.split(".")
        with contextlib.suppress(AttributeError):  # this release has no such function
            owner = functools.reduce(getattr, owners, module)
            real = inspect.getattr_static(owner, name, None)
            if isinstance(real, classmethod):
                setattr(owner, name, classmethod(_override(real.__func__, name, forced)))
            else:
                setattr(owner, name, _override(getattr(owner, name), name, forced))


def _override(real: Callable[..., Any], name: str, forced: dict[str, Any] | None) -> Callable[..., Any]:
    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        changes.note(_NOTE)
        _set_switches()  # the script may have set its own since
        if forced is None:
            return True if name == "login" else None
        bound = inspect.signature(real).bind(*args, **kwargs)
        bound.arguments.update({key: value for key, value in forced.items() if key in bound.signature.parameters})
        return real(*bound.args, **bound.kwargs)

    return call


def _make_up_mlflow_ids(module: ModuleType) -> None:
    """The local store has every run and experiment that is asked for, since the user's server may have it."""
    made_up_runs: set[str] = set()

    def get_experiment(original: Callable[..., Any], store: Any, experiment_id: str | None) -> Any:
        if experiment_id is not None and not store._has_experiment(experiment_id):
            is_chosen = experiment_id == os.environ.get("MLFLOW_EXPERIMENT_ID")
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") if is_chosen else None
            store._create_experiment_with_id(name or f"Experiment {experiment_id}", experiment_id, None, None)
        return original(store, experiment_id)

    def find_run(original: Callable[..., Any], store: Any, run_id: str, *args: Any, **kwargs: Any) -> Any:
        if original(store, run_id, *args, **kwargs)[1] is None and run_id not in made_up_runs:
            made_up_runs.add(run_id)
            # The store takes no id for a new run, but draws one.
            with mock.patch.object(module, "uuid", SimpleNamespace(uuid4=lambda: SimpleNamespace(hex=run_id))):
                store.create_run(None, user_id="", start_time=0, tags=[], run_name=None)
        return original(store, run_id, *args, **kwargs)

    def get_run(original: Callable[..., Any], store: Any, run_id: str) -> Any:
        run = original(store, run_id)
        # MLflow resumes only a run of the active experiment, which the script may choose after it has read the run.
        active = getattr(sys.modules.get("mlflow.tracking.fluent"), "_active_experiment_id", None)
        if active and run_id in made_up_runs:
            run.info._experiment_id = active
        return run

    around(module.FileStore, "get_experiment", get_experiment)
    around(module.FileStore, "_find_run_root", find_run)
    around(module.FileStore, "get_run", get_run)


def _make_up_mlflow_names(module: ModuleType) -> None:
    """This is done in the client, because the store looks a name up before it creates an experiment."""

    def get_by_name(original: Callable[..., Any], client: Any, name: str) -> Any:
        chosen = os.environ.get("MLFLOW_EXPERIMENT_ID") if name == os.environ.get("MLFLOW_EXPERIMENT_NAME") else None
        return original(client, name) or client.get_experiment(chosen or client.create_experiment(name))

    around(module.TrackingServiceClient, "get_experiment_by_name", get_by_name)


def _report_from_threads(module: ModuleType) -> None:
    """Offline, ClearML waits for minutes for the process that it reports from by default."""
    module.Task._report_subprocess_enabled = False
