"""How the work is spread over ranks and experts."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from graftwork.config.fields import MODEL_COMMANDS, STEP_COMMANDS, Amount, Degree, PositiveAmount, Section, setting


class MoeSettings(Section, read_by=MODEL_COMMANDS, on_resume="free"):
    experts: Literal["auto", "torch_mm", "loop", "streamed"] = setting("auto", "The kernel that runs routed experts")
    dispatcher: Literal["auto", "all_to_all", "hybridep"] = setting(
        "auto", "How tokens reach other ranks' experts; auto is hybridep where it can run"
    )
    aux_loss_coef: Amount = setting(
        0.0,
        "Weight of the router's load-balancing loss, for tuning=full",
        read_by=f"{STEP_COMMANDS} serve",
        on_resume="logged",
    )


class ParallelSettings(Section, read_by=MODEL_COMMANDS, on_resume="free"):
    dp: Degree = setting(1, "Data replicas. A job has dp x cp x tp x pp ranks")
    cp: Degree = setting(1, "Ranks that split each row's tokens. They sample as further replicas")
    tp: Degree = setting(1, "Ranks that split each layer, the embedding and the head")
    sequence: bool = setting(False, "Under tp, split the norms and the residual stream by token too")
    pp: Degree = setting(1, "Pipeline stages")
    ep: Degree = setting(1, "Ranks that split the routed experts. It reuses ranks, and divides dp x cp x tp")
    fsdp: bool = setting(False, "Shard the base's weights over the dp x cp ranks")
    reshard_after_forward: bool = setting(True, "Under fsdp, free a layer's weights between forward and backward")
    reshard_when_sampling: bool | None = setting(
        None, "Under fsdp, gather each layer anew for every sampled token. Unset: only if the weights do not fit"
    )
    timeout: Annotated[PositiveAmount, Field(le=10**6)] = setting(600.0, "Seconds that a rank waits for the others")

    @property
    def samples_unsharded(self) -> bool | None:
        """Whether FSDP's weights stay gathered while the model samples. None leaves that to the memory."""
        if self.reshard_when_sampling is None:
            return None if self.reshard_after_forward else True
        return not self.reshard_when_sampling

    @model_validator(mode="after")
    def _check_switches(self) -> Self:
        if self.fsdp and self.dp * self.cp == 1:
            raise ValueError(
                "parallel.fsdp shards over data replicas; raise parallel.dp or parallel.cp, or set parallel.fsdp=false"
            )
        if self.sequence and self.tp == 1:
            raise ValueError(
                "parallel.sequence splits tokens over tensor-parallel ranks; raise parallel.tp, or set "
                "parallel.sequence=false"
            )
        if not self.fsdp and not self.reshard_after_forward:
            raise ValueError("parallel.reshard_after_forward needs parallel.fsdp=true")
        if not self.fsdp and self.reshard_when_sampling is not None:
            raise ValueError("parallel.reshard_when_sampling needs parallel.fsdp=true")
        if self.reshard_when_sampling and not self.reshard_after_forward:
            raise ValueError("parallel.reshard_when_sampling=true needs parallel.reshard_after_forward=true")
        return self
