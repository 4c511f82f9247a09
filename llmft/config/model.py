"""The `model` and `tokenizer` sections."""

import os
import re
from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from llmft.types.section import Count, Fraction, Integer, NonNegative, Positive, Section, Text, Texts

NAMED_TEMPLATES = ("chatml", "chatml-tools", "headings")
"""The files of `data/chat/named/`."""
HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
"""The form of a repository's name on the Hub."""
_INITS_FROM_BASE = ("eva", "olora", "pissa", "corda", "astra", "loftq", "lora_ga", "mica", "nora")


class LoraArgs(Section):
    """The arguments of `peft.LoraConfig`."""

    r: Count = 16
    """The adapters' rank."""
    lora_alpha: Count | Positive = 32
    """The update is scaled by `lora_alpha / r`."""
    lora_dropout: Fraction = 0.0
    """Dropout on the adapters' input."""
    target_modules: Text | tuple[Text, ...] | None = None
    """Layer names, a regular expression, or `all-linear`. Default: `all-linear`, without `target_parameters`."""
    exclude_modules: Text | tuple[Text, ...] | None = None
    """Layer names, or a regular expression, to leave without an adapter."""
    target_parameters: Texts | None = None
    """Parameters to adapt directly, such as fused experts."""
    modules_to_save: Texts | None = None
    """Modules to train in full beside the adapters."""
    bias: Literal["none", "all", "lora_only"] = "none"
    """Which of the base model's biases to train."""
    lora_bias: bool = False
    """Give each B matrix a bias."""
    use_rslora: bool = False
    """Scale by `lora_alpha / sqrt(r)`."""
    use_dora: bool = False
    """Also train each output's magnitude (DoRA)."""
    init_lora_weights: bool | Literal["gaussian", "orthogonal"] = True
    """How the adapters start. Methods that read the base weights or the data are refused."""
    layers_to_transform: Integer | tuple[Integer, ...] | None = None
    """The indices of the blocks that get adapters."""
    layers_pattern: Text | tuple[Text, ...] | None = None
    """The name of the block list, for `layers_to_transform`."""
    layer_replication: tuple[tuple[Integer, Integer], ...] | None = None
    """Build a deeper model from these ranges of the base's blocks. Exports as an adapter only."""
    rank_pattern: dict[str, Count] = {}
    """Another rank for the layers that match a name or pattern."""
    alpha_pattern: dict[str, Count | Positive] = {}
    """Another alpha for the layers that match a name or pattern."""
    trainable_token_indices: tuple[Integer, ...] | dict[str, tuple[Integer, ...]] | None = None
    """Embedding rows to train."""
    ensure_weight_tying: bool = False
    """Keep a tied embedding and head tied when either is adapted or saved."""
    fan_in_fan_out: bool = False
    """The layers store their weight as (in, out). PEFT detects this."""
    task_type: Literal["CAUSAL_LM", "SEQ_CLS"] = "CAUSAL_LM"
    """The objective decides this: `SEQ_CLS` for a classifier or a reward model."""
    peft_type: Literal["LORA"] = "LORA"
    """Always `LORA`."""

    @model_validator(mode="before")
    @classmethod
    def _adapts_all_linear_layers(cls, keys: Any) -> Any:
        names_targets = not isinstance(keys, dict) or keys.get("target_modules") or keys.get("target_parameters")
        return keys if names_targets else keys | {"target_modules": "all-linear"}

    @field_validator("task_type", "peft_type", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.upper() if isinstance(value, str) else value

    @field_validator("init_lora_weights", mode="before")
    @classmethod
    def _needs_no_base_weights(cls, value: Any) -> Any:
        if isinstance(value, str) and value.lower().startswith(_INITS_FROM_BASE):
            raise ValueError(
                f"'{value}' is not supported, because it is computed from the base weights or the data. Use true, "
                "gaussian or orthogonal, or make the adapter with PEFT and give it as model.pretrained_lora_id_or_path"
            )
        return value

    @field_validator("target_modules", "exclude_modules")
    @classmethod
    def _is_a_pattern(cls, value: Any) -> Any:
        if isinstance(value, str):
            try:
                re.compile(value)
            except re.error as error:
                raise ValueError(f"'{value}' is not a regular expression ({error}); give a list of names") from None
        return value


class Lora(Section):
    args: LoraArgs = LoraArgs()
    experts: bool | None = None
    """`true` also adapts a mixture's experts; `false` leaves them and its routers out. Default: as `args` has it."""


class Model(Section):
    name: Literal["hf_causal_lm"] = "hf_causal_lm"
    """Always `hf_causal_lm`."""
    pretrained_model_name_or_path: Text
    """A Hub id, a model's folder, or a run folder or checkpoint, which stands for its merged model."""
    revision: Text | None = None
    """A branch, tag or commit on the Hub, or a run's checkpoint."""
    pretrained: bool = True
    """`false` takes the architecture and starts from random weights."""
    config_overrides: dict[str, Any] = {}
    """Values to change in the model's config."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    use_auth_token: bool | Text | None = None
    """A Hub token, best given as `${oc.env:HF_TOKEN}`. Default: the one from `hf auth login`."""
    lora: Lora | None = None
    """Leave out for a full fine-tune. `model.peft_config` is a synonym of `model.lora.args`."""
    pretrained_lora_id_or_path: Text | None = None
    """A PEFT adapter to go on training, or a run folder or checkpoint that has one."""
    pretrained_lora_revision: Text | None = None
    """That adapter's branch, tag or commit on the Hub, or its run's checkpoint."""
    quantization: Literal["nf4"] | None = None
    """`nf4` stores the frozen base in 4 bits (QLoRA)."""
    allow_embedding_resizing: bool = False
    """Grow the embedding for a tokenizer that is larger than it. `tokenizer.add_tokens` implies this."""
    router_aux_loss_coef: NonNegative = 0.0
    """The weight of a mixture of experts' load-balancing loss."""
    train_vision: Literal["none", "projector", "all"] = "none"
    """With images, what trains besides the language model: the projector, or the tower too."""
    processor_kwargs: dict[str, Any] = {}
    """Settings of the model's image processor, such as `max_pixels` or `do_image_splitting`."""

    @property
    def uses_lora(self) -> bool:
        return self.lora is not None or self.pretrained_lora_id_or_path is not None

    @property
    def has_keys_for_images(self) -> bool:
        return self.train_vision != "none" or bool(self.processor_kwargs)

    @model_validator(mode="after")
    def _frozen_base_is_consistent(self) -> Self:
        if self.quantization and not self.uses_lora:
            raise ValueError("quantization freezes the base, so there is nothing to train; add a model.lora section")
        if self.uses_lora and not self.pretrained:
            raise ValueError("pretrained: false with LoRA would adapt frozen random weights; remove one of the two")
        return self


class Tokenizer(Section):
    name: Text | None = None
    """A Hub id or a local folder. Default: the loaded checkpoint's, the continued adapter's, or else the model's."""
    kwargs: dict[str, Any] = {}
    """Arguments of `AutoTokenizer.from_pretrained`."""
    chat_template: Text | None = None
    """Replaces the tokenizer's template: a Jinja file, or llmft's own `chatml`, `chatml-tools` or `headings`."""
    add_tokens: Texts = ()
    """New tokens to add and train."""

    @property
    def has_named_template(self) -> bool:
        return self.chat_template in NAMED_TEMPLATES and not os.path.isfile(self.chat_template or "")
