"""Keeps a checked command from uploading to the Hugging Face Hub and from reporting to experiment trackers."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import sys
import tempfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

from samestep.records import changes
from samestep.virtual.core import patching

_NOTE = "Nothing was uploaded or sent to an experiment tracker, and the command went on as though it had been."
#: The libraries' own switches. A script's arguments outrank them, so `_trackers` overrides those as well.
_SWITCHES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",  # TRL honours it too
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
}
#: The methods of `HfApi` that change something on the Hub, and among them those that return a commit.
_HUB_WRITES = re.compile(
    r"(create|delete|upload|preupload|update|move|duplicate|add|set|copy|batch|sync|merge|comment|super|permanently)_"
)
_HUB_COMMITS = re.compile(r"create_commit|(upload|delete)_(files?|folder)")


def _trackers() -> dict[str, dict[str, dict[str, Any] | None]]:
    """By module and function, the arguments that keep a tracker local, or None if the call is to be skipped."""
    local = os.path.join(os.environ.get("TMPDIR") or tempfile.gettempdir(), "trackers")  # noqa: PTH118
    mlflow = {"store_uri": f"file://{local}/mlflow"}
    remote = dict.fromkeys(("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url"))
    return {
        "wandb": {"init": {"mode": "disabled"}, "login": None},
        "mlflow.tracking._tracking_service.registry": {"TrackingStoreRegistry.get_store": mlflow},
        "mlflow.tracking._model_registry.registry": {"ModelRegistryStoreRegistry.get_store": mlflow},
        "comet_ml": {"start": {"online": False}, "Experiment.__init__": {"disabled": True}, "login": None},
        "neptune": {f"{kind}.__init__": {"mode": "debug"} for kind in ("Run", "Model", "ModelVersion", "Project")},
        "neptune_scale": {"Run.__init__": {"mode": "disabled"}},
        "clearml": {"Task.init": {}},
        "clearml.utilities.check_updates": {"CheckPackageUpdates.check_new_package_available": None},
        "swanlab": {"init": {"mode": "disabled"}, "login": None},
        # These two have no switch. They stay local unless they are given a server.
        "trackio": {"init": remote, "sync": None, "freeze": None},
        "aim": {"Run.__init__": {"repo": f"{local}/aim"}},
        # These read the repository after creating it, which fails if it was never created.
        "transformers.utils.hub": {"PushToHubMixin.push_to_hub": None},
        "datasets": {
            f"{kind}.push_to_hub": None for kind in ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
        },
        "huggingface_hub.repocard": {"RepoCard.validate": None},
    }


def _override(real: Callable[..., Any], name: str, forced: dict[str, Any] | None) -> Callable[..., Any]:
    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        changes.note(_NOTE)
        _set_switches()  # the script may have set its own since
        if name == "push_to_hub":
            return _commit(kwargs.get("repo_id") or args[1])
        if forced is None:
            return True if name == "login" else None
        bound = inspect.signature(real).bind(*args, **kwargs)
        bound.arguments.update({key: value for key, value in forced.items() if key in bound.signature.parameters})
        return real(*bound.args, **bound.kwargs)

    return call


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


def _repository(repo_id: str, repo_type: str | None = None) -> Any:
    hub = sys.modules["huggingface_hub"]
    prefix = f"{repo_type}s/" if repo_type in ("dataset", "space") else ""
    # The Hub would put a bare name under the user's account.
    return hub.RepoUrl(f"{hub.constants.ENDPOINT}/{prefix}{repo_id if '/' in repo_id else f'user/{repo_id}'}")


def _commit(repo_id: str, repo_type: str | None = None) -> Any:
    url = f"{_repository(repo_id, repo_type)}/commit/{'0' * 40}"
    return sys.modules["huggingface_hub"].CommitInfo(
        commit_url=url, commit_message="", commit_description="", oid="0" * 40
    )


def _pretend(real: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(real)
    def call(api: Any, *args: Any, **kwargs: Any) -> Any:
        changes.note(_NOTE)
        given = inspect.signature(real).bind(api, *args, **kwargs).arguments
        answer = _repository if name == "create_repo" else _commit if _HUB_COMMITS.fullmatch(name) else None
        result = answer(given["repo_id"], given.get("repo_type")) if answer else None
        return api.run_as_future(lambda: result) if given.get("run_as_future") else result

    return call


def _disarm_hub(module: ModuleType) -> None:
    for name, method in list(vars(module.HfApi).items()):
        if _HUB_WRITES.match(name) and inspect.isfunction(method):
            setattr(module.HfApi, name, _pretend(method, name))
            if name in vars(module):  # the functions of the module are methods that are already bound
                setattr(module, name, getattr(module.api, name))


def _set_switches() -> None:
    os.environ.update(_SWITCHES)
    for name in ("SPACE_ID", "SERVER_URL", "DATASET_ID", "BUCKET_ID", "WEBHOOK_URL"):
        os.environ.pop(f"TRACKIO_{name}", None)


def install() -> None:
    """Make this process's uploads and trackers succeed without sending anything. Downloads still work."""
    _set_switches()
    patching.after_import("huggingface_hub.hf_api", _disarm_hub)
    for module, functions in _trackers().items():
        patching.after_import(module, functools.partial(_override_all, functions))
