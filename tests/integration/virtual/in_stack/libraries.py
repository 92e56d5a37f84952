"""Unmodified libraries take their CUDA paths."""

import bitsandbytes
import safetensors.torch
import torch
import transformers
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

PROMPT = [[3, 4, 5]]


def saved_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=12, **sizes)).eval()
    model.save_pretrained("model")
    return model


def check_an_automatic_device_map_splits_a_model_that_then_generates():
    expected = saved_model().generate(torch.tensor(PROMPT), max_new_tokens=4, do_sample=False)
    model = AutoModelForCausalLM.from_pretrained("model", device_map="auto")
    assert {parameter.device.index for parameter in model.parameters()} == {0, 1, 2, 3}
    prompt = torch.tensor(PROMPT).cuda()
    assert model.generate(prompt, max_new_tokens=4, do_sample=False).tolist() == expected.tolist()
    for settings in ({"do_sample": True, "top_p": 0.9}, {"num_beams": 2}, {"cache_implementation": "static"}):
        assert model.generate(prompt, min_new_tokens=2, max_new_tokens=2, **settings).shape == (1, 5)


def check_a_mixture_of_experts_trains_and_generates_as_on_the_cpu():
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_attention_heads=8, **sizes))
    results = []
    for device in ("cpu", "cuda:1"):
        prompt = torch.tensor(PROMPT, device=device)
        loss = model.to(device)(prompt, labels=prompt).loss
        gradients = [gradient.cpu() for gradient in torch.autograd.grad(loss, list(model.parameters()))]
        results.append([gradients, model.generate(prompt, max_new_tokens=2).cpu()])
    torch.testing.assert_close(*results)


def check_quantized_models_stay_close_to_the_original():
    expected = saved_model()(torch.tensor(PROMPT)).logits
    for settings in (
        {"load_in_8bit": True},
        *({"load_in_4bit": True, "bnb_4bit_quant_type": t} for t in ("nf4", "fp4")),
    ):
        config = transformers.BitsAndBytesConfig(**settings)
        model = AutoModelForCausalLM.from_pretrained("model", quantization_config=config, device_map={"": 1})
        logits = model(torch.tensor(PROMPT).cuda(1)).logits
        assert model.model.layers[0].mlp.up_proj.weight.element_size() == 1
        assert logits.device.index == 1
        assert torch.cosine_similarity(logits.cpu().float().flatten(), expected.flatten(), dim=0) > 0.9


def check_eight_bit_optimizers_descend():
    weight = torch.nn.Parameter(torch.ones(400, 400, device="cuda"))
    weight.sum().backward()
    bitsandbytes.optim.AdamW8bit([weight], lr=0.1, weight_decay=0).step()
    torch.testing.assert_close(weight.detach(), torch.full_like(weight, 0.9))


def check_safetensors_load_onto_a_gpu():
    safetensors.torch.save_file({"weight": torch.ones(2).cuda()}, "weights")
    for device in ("cuda:1", 1):
        assert str(safetensors.torch.load_file("weights", device=device)["weight"].device) == "cuda:1"
    assert safetensors.torch.load_file("weights")["weight"].is_cpu
