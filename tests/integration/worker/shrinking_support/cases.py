"""What scripts do to get a model. All cases run in one process, which writes the failure of each to outcomes.json."""

import json
import random
import sys
import traceback
from pathlib import Path

from folders import FULL, LLAMA, SMALL, publish, write

from samestep.records import changes
from samestep.worker.refusals import Misconfigured
from samestep.worker.shrink import diversions as shrinking

shrinking.install(Path("scratch"))
shrinking.guard_memory(2**29)
assert not {"torch", "transformers"} & sys.modules.keys()

import accelerate  # noqa: E402
import numpy  # noqa: E402
import peft  # noqa: E402
import safetensors.torch  # noqa: E402
import torch  # noqa: E402
import transformers as hf  # noqa: E402

BIG = write("big", {"config.json": LLAMA, "model.safetensors": "never read"})
CausalLM = hf.AutoModelForCausalLM
TOKENS = torch.arange(3, 27).reshape(2, 12)


def published(model_type, **fields):
    hf.AutoConfig.for_model(model_type, **fields).save_pretrained(model_type)
    return model_type


def learns(model, **inputs):
    inputs = {"input_ids": TOKENS, "labels": TOKENS, **inputs}
    loss = model.train()(**{name: value.to(model.device) for name, value in inputs.items() if value is not None}).loss
    loss.backward()
    norms = [parameter.grad.float().norm() for parameter in model.parameters() if parameter.grad is not None]
    return bool(loss.isfinite() and 0 < sum(norms) < float("inf"))


def same_weights(one, other):
    one, other = one.state_dict(), other.state_dict()
    return one.keys() == other.keys() and all(one[k].float().cpu().equal(other[k].float().cpu()) for k in one)


def refusal(action, *args, **kwargs):
    try:
        action(*args, **kwargs)
    except Misconfigured as error:
        assert "\n" not in str(error)
        return str(error)
    raise AssertionError("nothing was refused")


def case_folder():
    model = CausalLM.from_pretrained(BIG, torch_dtype="auto")
    assert (model.num_parameters(), model.dtype) == (SMALL, torch.bfloat16)
    assert model.name_or_path == model.config._name_or_path == BIG
    config = model.config
    assert (config.vocab_size, config.max_position_embeddings, config.attention_dropout) == (512, 8192, 0.125)
    assert [sentence for sentence in changes.noted if "shrunk" in sentence] == [
        f"The model big was shrunk from {FULL:,} to {SMALL:,} parameters, and its weights were made up."
    ]
    assert learns(model)


def case_hub_name_revision_and_subfolder():
    name = publish("acme/big", {"config.json": LLAMA, "generation_config.json": {"eos_token_id": [5, 6]}})
    publish(name, {"next/config.json": {**LLAMA, "vocab_size": 600}}, "v2", "b" * 40)
    for loader in (CausalLM, hf.LlamaForCausalLM):
        model = loader.from_pretrained(name)
        assert (model.name_or_path, model.generation_config.eos_token_id) == (name, [5, 6])
        assert loader.from_pretrained(name, revision="v2", subfolder="next").lm_head.weight.shape == (600, 64)


def case_overrides():
    config = hf.AutoConfig.from_pretrained(BIG)
    assert config.hidden_size == 64
    config.vocab_size, config.num_hidden_layers = 700, 1
    for loader in (CausalLM, hf.LlamaForCausalLM):
        for options in ({"config": config}, {"vocab_size": 700, "num_hidden_layers": 1, "hidden_size": 2048}):
            model = loader.from_pretrained(BIG, attn_implementation="eager", **options)
            assert (model.lm_head.weight.shape, len(model.model.layers)) == ((700, 64), 1)
            assert model.config._attn_implementation == "eager"
    assert len(CausalLM.from_pretrained(published("qwen2", vocab_size=512), num_hidden_layers=4).model.layers) == 2


def case_from_config():
    assert CausalLM.from_config(hf.AutoConfig.from_pretrained(BIG)).num_parameters() == SMALL
    assert f"from the config of big was shrunk from {FULL:,} to {SMALL:,}" in changes.noted[0]
    assert hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA)).num_parameters() == SMALL
    with accelerate.init_empty_weights():
        model = CausalLM.from_config(hf.AutoConfig.from_pretrained(BIG, vocab_size=513))
    assert model.lm_head.weight.is_meta and model.lm_head.weight.shape == (513, 64)


def case_weights_are_fixed_and_leave_no_trace():
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()

    folder, calls, before = write("wordy", {"config.json": {**LLAMA, "vocab_size": 20000}}), [], states()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1)):
        model = CausalLM.from_pretrained(folder, torch_dtype=torch.float32)
    assert states() == before and not calls
    assert all(same_weights(model, CausalLM.from_pretrained(folder, torch_dtype=t)) for t in (torch.half, "auto"))
    assert model.lm_head.weight.unique(dim=0).shape[0] == 20000
    assert model.lm_head.weight[0, :2].tolist() == [-0.0098876953125, -0.0546875]  # in every release
    smaller = write("student", {"config.json": {**LLAMA, "vocab_size": 20000, "num_hidden_layers": 16}})
    assert not same_weights(model, CausalLM.from_pretrained(smaller))


def case_saved_models_keep_their_weights():
    sizes = {"vocab_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 2}
    built = [hf.LlamaForCausalLM(hf.LlamaConfig(hidden_size=width, **sizes)) for width in (16, 128)]
    assert [model.config.hidden_size for model in built] == [16, 128] and not changes.noted
    for number, model in enumerate([*built, CausalLM.from_pretrained(BIG)]):
        model.lm_head.weight.data.fill_(3)
        model.save_pretrained(f"saved{number}")
        assert same_weights(model, CausalLM.from_pretrained(f"saved{number}"))
    Path("saved0/model.safetensors").unlink()
    assert CausalLM.from_pretrained("saved0").lm_head.weight.shape == (64, 16)
    assert changes.noted[-1] == "The model saved0 has no weights at hand, so they were made up."


def case_other_heads():
    reward = hf.AutoModelForSequenceClassification.from_pretrained(BIG, num_labels=1, torch_dtype=torch.float32)
    assert reward.score.weight.shape == (1, 64) and learns(reward, labels=torch.ones(2))
    assert learns(hf.AutoModelForSeq2SeqLM.from_pretrained(published("t5", vocab_size=512, decoder_start_token_id=0)))
    assert learns(hf.AutoModelForMaskedLM.from_pretrained(published("bert", vocab_size=512)))
    assert hf.BertModel.from_pretrained("bert", add_pooling_layer=False).pooler is None
    images = {"input_ids": None, "pixel_values": torch.rand(2, 3, 224, 224), "labels": torch.tensor([0, 1])}
    assert learns(hf.AutoModelForImageClassification.from_pretrained(published("vit")), **images)


def case_experts_and_hybrids():
    mixtral = CausalLM.from_pretrained(published("mixtral", vocab_size=512, router_aux_loss_coef=0.25))
    assert mixtral.config.router_aux_loss_coef == 0.25 and learns(mixtral)
    for model_type in {"deepseek_v3", "qwen3_moe", "qwen3_next", "gpt_oss", "mamba2"} & set(hf.CONFIG_MAPPING.keys()):
        model, loading = CausalLM.from_pretrained(published(model_type, vocab_size=512), output_loading_info=True)
        assert model.num_parameters() < 10**6 and not loading["missing_keys"] and learns(model)
        if model_type in ("qwen3_next", "gpt_oss"):
            assert len(set(model.config.layer_types)) == 2
        if model_type == "deepseek_v3":
            assert [hasattr(layer.mlp, "experts") for layer in model.model.layers] == [False, True]


def case_multimodal():
    folder = published("llava", text_config=LLAMA, image_token_index=500, image_seq_length=576)
    model = hf.LlavaForConditionalGeneration.from_pretrained(folder)
    assert (model.config.text_config.hidden_size, model.config.vision_config.hidden_size) == (64, 64)
    tokens = torch.tensor([[1, *[500] * 576, 7, 8]])
    inputs = {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens)}
    assert learns(model, pixel_values=torch.rand(1, 3, 336, 336), **inputs)


def case_remote_code():
    code = (
        "import transformers\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = {**LLAMA, "model_type": "own", "auto_map": {"AutoConfig": "own.Config", CausalLM.__name__: "own.Model"}}
    model = CausalLM.from_pretrained(write("own", {"config.json": config, "own.py": code}), trust_remote_code=True)
    assert (type(model).__name__, model.num_parameters()) == ("Model", SMALL) and learns(model)


def case_device_map():
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers": 0, "model.norm": 1, "lm_head": 1}
    model = CausalLM.from_pretrained(BIG, device_map=places)
    assert (model.device.index, model.lm_head.weight.device.index) == (0, 1)


def case_quantization():
    def layer(folder, **options):
        model = CausalLM.from_pretrained(folder, device_map={"": 0}, **options)
        assert learns(model)
        return type(model.model.layers[0].mlp.up_proj).__name__

    assert layer(BIG, quantization_config=hf.BitsAndBytesConfig(load_in_4bit=True)) == "Linear4bit"
    assert layer(BIG, quantization_config=hf.BitsAndBytesConfig(load_in_8bit=True)) == "Linear8bitLt"
    nf4 = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").to_dict()
    assert layer(write("nf4", {"config.json": {**LLAMA, "quantization_config": nf4}})) == "Linear4bit"
    gptq = {"quant_method": "gptq", "bits": 4}
    assert layer(write("gptq", {"config.json": {**LLAMA, "quantization_config": gptq}})) == "Linear"
    assert "The model gptq is stored quantized by gptq, and was loaded without quantization." in changes.noted


def case_a_quantized_checkpoint_forbids_what_it_would_at_full_size():
    def refusal(method, *, lora, **options):
        folder = write(method, {"config.json": {**LLAMA, "quantization_config": {"quant_method": method, "bits": 4}}})
        model = CausalLM.from_pretrained(folder, **options)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])) if lora else model
        try:
            hf.Trainer(model, hf.TrainingArguments("out", report_to="none"))
        except ValueError as error:
            return str(error)
        return ""

    assert "purely quantized" in refusal("gptq", lora=False)
    assert not refusal("gptq", lora=True)
    if hasattr(hf, "Mxfp4Config"):  # from transformers 4.55 on
        assert "do not support training" in refusal("mxfp4", lora=True)
        assert not refusal("mxfp4", lora=False, quantization_config=hf.Mxfp4Config(dequantize=True))


def case_adapters():
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": BIG, "r": 4}
    files = {"adapter_config.json": {**settings, "target_modules": ["q_proj"], "layers_to_transform": [0, 31]}}
    weight = {"base_model.model.model.layers.31.self_attn.q_proj.lora_A.weight": torch.zeros(4, 4096)}
    safetensors.torch.save_file(weight, Path(write("lora", files), "adapter_model.safetensors"))
    injected = CausalLM.from_pretrained(BIG)
    injected.load_adapter("lora")
    wrapped = peft.PeftModel.from_pretrained(CausalLM.from_pretrained(BIG), "lora", is_trainable=True)
    models = [
        wrapped,
        injected,
        peft.AutoPeftModelForCausalLM.from_pretrained("lora"),
        peft.PeftModel.from_pretrained(CausalLM.from_pretrained(BIG), publish("acme/lora", files)),
        CausalLM.from_pretrained("lora"),
        hf.LlamaForCausalLM.from_pretrained("lora"),
    ]
    found = [[p.float() for name, p in model.named_parameters() if "lora_B" in name] for model in models]
    assert all(len(each) == 2 and each[1].any() and each[1].equal(found[0][1]) for each in found)
    assert {model.peft_config["default"].base_model_name_or_path for model in models} == {BIG}
    assert learns(wrapped)
    assert "The adapter lora was shrunk to fit its model, and its weights were made up." in changes.noted

    projection = wrapped.base_model.model.model.layers[0].self_attn.q_proj
    projection.lora_B["default"].weight.data.fill_(3)
    wrapped.save_pretrained("trained")
    wrapped.load_adapter("trained", "again")
    wrapped.load_adapter("lora", "first")
    assert [bool(projection.lora_B[name].weight.eq(3).all()) for name in ("again", "first")] == [True, False]


def case_missing_config():
    for name in ("acme/absent", write("empty", {"README": ""})):
        for loader in (CausalLM, hf.LlamaForCausalLM):
            line = refusal(loader.from_pretrained, name)
            assert line.startswith(f"cannot fetch the config of {name} (") and "holds its config.json" in line
    assert "cannot fetch" in refusal(hf.AutoConfig.from_pretrained, "acme/absent")


def case_bad_shrinking_is_refused():
    class Rigid(hf.LlamaForCausalLM):
        def forward(self, input_ids):
            return self.model.embed_tokens(input_ids) @ torch.ones(4096, 1)

    class Vast(hf.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.table = torch.nn.Embedding(10**6, 10**4)

    assert refusal(Rigid.from_pretrained, BIG).startswith("cannot shrink big (RuntimeError")
    assert "it would still have 10,000," in refusal(Vast.from_pretrained, BIG)


def case_memory_guard():
    def untouched():
        return torch.nn.Parameter(torch.empty(2**25))

    assert all(untouched().numel() for _ in range(10))  # each is freed before the next
    assert "it may use 0.5 GiB" in refusal(lambda: [untouched() for _ in range(10)])
    for side in (20_000, 10**7):
        assert "smaller model" in refusal(torch.nn.Linear, side, side)
    empty = torch.nn.Linear(20_000, 20_000, device="meta")
    assert "smaller model" in refusal(empty.to_empty, device="cpu")


outcomes = {}
for name in sys.argv[1:]:
    changes.noted.clear()
    try:
        globals()[f"case_{name}"]()
        outcomes[name] = None
    except Exception:
        outcomes[name] = traceback.format_exc()
Path("outcomes.json").write_text(json.dumps(outcomes))
