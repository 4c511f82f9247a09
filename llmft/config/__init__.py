"""OmegaConf in, a frozen `Recipe` out. Nothing here imports torch."""
