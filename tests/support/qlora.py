"""QLoRA by bitsandbytes' own layers, to compare with."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

NF4 = "model.quantization=nf4"


def bitsandbytes_model(folder, lora, weights):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=config)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **lora))
    model.load_state_dict(weights, strict=False)
    return model.train()  # in eval mode, bitsandbytes repacks its weights for a bf16 CPU kernel
