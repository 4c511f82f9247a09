"""The `fsdp_config`, `tp_config`, `pp_config` and `cp_config` sections."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from llmft.types.section import Count, Section

DtypeName = Literal["fp32", "bf16", "fp16"]
DTYPE_SYNONYMS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "amp_bf16": "bf16", "amp_fp16": "fp16"}


class MixedPrecision(Section):
    param_dtype: DtypeName | None = None
    """The type of gathered trainable weights. Default: as stored."""
    reduce_dtype: DtypeName | None = None
    """The type in which gradients are summed. Default: fp32."""

    @field_validator("*", mode="before")
    @classmethod
    def _synonyms(cls, value: Any) -> Any:
        return DTYPE_SYNONYMS.get(value, value) if isinstance(value, str) else value


class Fsdp(Section):
    sharding_strategy: Literal["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2"] = (
        "FULL_SHARD"
    )
    """`SHARD_GRAD_OP` keeps weights gathered until backward. The hybrid ones add replicas. `NO_SHARD` is DDP."""
    data_parallel_shard_degree: Literal[-1] | Count = -1
    """The ranks that share one copy of the model. -1 takes the rest, or one node under a hybrid strategy."""
    data_parallel_replicate_degree: Literal[-1] | Count | None = None
    """The number of copies."""
    mixed_precision: Literal["DEFAULT", "PURE", "FULL"] | MixedPrecision = "DEFAULT"
    """`DEFAULT` gathers in `precision` and sums gradients in fp32; `PURE` does both in `precision`, `FULL` in fp32."""
    activation_checkpointing: bool | Literal["auto"] | None = None
    """The same as the top-level key."""
    activation_cpu_offload: bool = False
    """Keep the activations saved for backward in host memory."""
    cpu_offload: bool = False
    """Keep shards, gradients and optimizer state in host memory."""
    keep_base_gathered: bool | Literal["auto"] = "auto"
    """Gather the frozen base once and keep it. `auto` does so on GPUs where it clearly fits."""

    @field_validator("sharding_strategy", "mixed_precision", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.upper() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _no_shard_is_plain(self) -> Self:
        if self.sharding_strategy == "NO_SHARD" and (self.cpu_offload or self.data_parallel_shard_degree > 1):
            raise ValueError(
                "cpu_offload and data_parallel_shard_degree need shards; use sharding_strategy: FULL_SHARD"
            )
        return self


class TensorParallel(Section):
    tensor_parallel_degree: Count = 1
    """The ranks that split each layer."""
    sequence_parallel: bool = False
    """Also split the tokens between the layers."""


class PipelineParallel(Section):
    pipeline_parallel_degree: Count = 1
    """The stages that the blocks are split into."""


class ContextParallel(Section):
    context_parallel_degree: Count = 1
    """The ranks that split each sequence. With `fsdp_config`, the weights are sharded over them too."""


class Layout(Section):
    """The keys of a recipe that say how a model runs on ranks. `eval` and `generate` make one without a recipe."""

    precision: str | None = None
    kernels: Literal["auto", "portable", "unfused"] = "auto"
    """`unfused` leaves out the kernels that must be compiled, which takes longer than a short command runs."""
    compile: bool = False
    fsdp_config: Fsdp | None = None
    tp_config: TensorParallel = TensorParallel()
    pp_config: PipelineParallel = PipelineParallel()
    cp_config: ContextParallel = ContextParallel()
    dist_timeout: float = 600.0
