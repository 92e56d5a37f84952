"""`vllm serve`: completions, and the endpoints through which a trainer replaces the weights. It listens on loopback."""

from __future__ import annotations

import argparse
import http.server
import json
import os
import threading
import traceback
from typing import Any

from samestep.virtual.core.refusals import refuse
from samestep.worker import refusals
from samestep.worker.vllm import transfer
from samestep.worker.vllm.engine import LLM
from samestep.worker.vllm.sampling import ADVICE, SamplingParams

#: The fields of a request that say how to word the answer. It always has the ids of the tokens.
_NO_SAMPLING = ("model", "return_token_ids", "return_tokens_as_token_ids", "top_logprobs", "tool_choice")
_FOR_TEMPLATES = ("tools", "chat_template", "chat_template_kwargs")


class Server(http.server.HTTPServer):
    """It answers one request at a time."""

    request_queue_size = 256

    def __init__(
        self, engine: LLM, port: int, ranks: int = 1, *, takes_weights: bool = True, is_in_dev_mode: bool = True
    ) -> None:
        super().__init__((transfer.get_ip(), port), _Handler)
        self._engine = engine
        self._communicator: transfer.PyNcclCommunicator | None = None
        self.has_own_gpu = True
        model = {"logprobs_mode": engine.model_config.logprobs_mode, "return_sampling_mask": False}
        config = {"weight_transfer_config": {"backend": "nccl"} if takes_weights else None, "model_config": model}
        self.routes: dict[str, Any] = {
            "/health": lambda _: {},
            "/v1/models": lambda _: {"data": [{"id": engine.model_config.model}]},
            "/v1/completions": self._complete,
            "/v1/chat/completions": self._chat,
        }
        self.for_development: dict[str, Any] = {
            "/server_info": lambda _: {"vllm_config": config},
            "/get_world_size": lambda _: {"world_size": ranks},
            "/init_weight_transfer_engine": self._connect,
            "/update_weights": self._update,
            **dict.fromkeys(("/start_weight_update", "/finish_weight_update", "/reset_prefix_cache"), lambda _: {}),
        }
        self.routes |= self.for_development if is_in_dev_mode else {}

    def _connect(self, request: dict[str, Any]) -> dict[str, Any]:
        given = request["init_info"]
        place = given["master_address"], given["master_port"], given["rank_offset"], given["world_size"]
        device = self._engine.collective_rpc(lambda worker: worker.device)[0]
        group = transfer.StatelessProcessGroup.create(*place)
        self._communicator = transfer.PyNcclCommunicator(group, device, is_own_gpu=self.has_own_gpu)
        return {}

    def _update(self, request: dict[str, Any]) -> dict[str, Any]:
        assert self._communicator, "no weight transfer engine was initialized"
        received = [(name, self._communicator.receive()) for name in request["update_info"]["names"]]
        self._engine.collective_rpc(lambda worker: worker.model_runner.model.load_weights(received))
        return {}

    def _complete(self, request: dict[str, Any]) -> dict[str, Any]:
        prompts = request.pop("prompt")
        prompts = [prompts] if isinstance(prompts, str) or isinstance(prompts[0], int) else prompts
        return _answer(self._engine.generate(prompts, _params(request)))

    def _chat(self, request: dict[str, Any]) -> dict[str, Any]:
        options = {name: request.pop(name, None) for name in _FOR_TEMPLATES}
        messages, count = (
            request.pop("messages"),
            (request.get("top_logprobs") or 0) if request.get("logprobs") else None,
        )
        return _answer(self._engine.chat(messages, _params(request | {"logprobs": count}), **options))


def _params(request: dict[str, Any]) -> SamplingParams:
    return SamplingParams(**{name: value for name, value in request.items() if name not in _NO_SAMPLING})


def _answer(outputs: list[Any]) -> dict[str, Any]:
    choices: list[dict[str, Any]] = []
    for request, output in ((each, output) for each in outputs for output in each.outputs):
        logprobs = output.logprobs and {
            "tokens": [f"token_id:{token}" for token in output.token_ids],
            "token_logprobs": [
                told[token].logprob for told, token in zip(output.logprobs, output.token_ids, strict=True)
            ],
            "top_logprobs": [{f"token_id:{t}": each.logprob for t, each in told.items()} for told in output.logprobs],
        }
        texts = {"text": output.text, "message": {"role": "assistant", "content": output.text}}
        tokens = {"prompt_token_ids": request.prompt_token_ids, "token_ids": output.token_ids}
        choices.append(
            {"index": len(choices), **texts, **tokens, "logprobs": logprobs, "finish_reason": output.finish_reason}
        )
    return {"choices": choices, "prompt_token_ids": outputs[0].prompt_token_ids}


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        path = self.path.partition("?")[0].rstrip("/")
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or b"{}")
        try:
            if path in self.server.routes:
                status, answer = 200, self.server.routes[path](request)
            elif path in self.server.for_development:
                status, answer = 404, {"detail": "Not Found"}
            else:
                refuse(f"The endpoint {path} of vLLM's server", ADVICE)()
        except Exception as error:
            traceback.print_exc()
            status, answer = 400, {"error": {"message": f"{type(error).__name__}: {error}"}}
            for listener in refusals.listeners if isinstance(error, NotImplementedError) else ():
                listener(error)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body := json.dumps(answer).encode())))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each request would bury the trainer's."""


def serve_in_thread(model: str) -> int:
    """Stand in for a server on another machine, with the options that TRL documents. Returns its port."""
    server = Server(LLM(model, gpu_memory_utilization=0, logprobs_mode="processed_logprobs"), 0)
    server.has_own_gpu = False
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


def main() -> None:
    parser = argparse.ArgumentParser("vllm", allow_abbrev=False)
    parser.add_argument("words", nargs="*")
    kinds = {"port": int, "seed": int, "tensor-parallel-size": int, "data-parallel-size": int, "max-model-len": int}
    texts = ("model", "tokenizer", "revision", "logprobs-mode", "weight-transfer-config", "speculative-config")
    for name, kind in {**kinds, "gpu-memory-utilization": float, **dict.fromkeys(texts, str)}.items():
        parser.add_argument(f"--{name}", f"--{name.replace('-', '_')}", type=kind, default=argparse.SUPPRESS)
    for name in ("trust-remote-code", "enable-lora"):
        parser.add_argument(f"--{name}", action="store_true")
    options = vars(parser.parse_known_args()[0])
    words, port, backend = options.pop("words"), options.pop("port", 8000), options.pop("weight_transfer_config", None)
    if words[:1] not in ([], ["serve"]):
        refuse(f"vllm {words[0]}", "Only vllm serve has a stand-in.")()
    engine, ranks = LLM(options.pop("model", None) or words[1], **options), options.get("tensor_parallel_size", 1)
    is_in_dev_mode = os.environ.get("VLLM_SERVER_DEV_MODE") == "1"
    Server(engine, port, ranks, takes_weights=bool(backend), is_in_dev_mode=is_in_dev_mode).serve_forever()


if __name__ == "__main__":
    main()
