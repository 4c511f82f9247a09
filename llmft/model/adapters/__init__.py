"""LoRA: from the recipe to PEFT's layers, their fused forward, and adapters that were saved before."""
