"""LoRA: turns the recipe into PEFT's layers, gives them a fused forward, and reads saved adapters."""
