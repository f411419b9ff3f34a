"""What a sae-lens folder says of the states that its autoencoder was trained on."""

from collections.abc import Mapping
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt
from torch import Tensor

from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.models.anatomy import Anatomy
from claimcard.models.tracing.hook_names import RESIDUAL_STREAM, WRITTEN_TO_STREAM, hook_part


class WeightProcessing(BaseModel):
    """How TransformerLens rewrote the model's weights. sae-lens asks for none of it unless the folder does."""

    center_writing_weights: bool | None = None
    fold_value_biases: bool | None = None


class Provenance(BaseModel):
    """The hook that the states came from, and the processing of the model. All of it may be unstated."""

    model_config = ConfigDict(frozen=True)
    hook_name: str | None = Field(None, validation_alias=AliasChoices("hook_name", "hook_point"))
    head: NonNegativeInt | None = Field(None, validation_alias=AliasChoices("hook_head_index", "hook_point_head_index"))
    hf_hook_name: str | None = None
    processing: WeightProcessing | None = Field(None, validation_alias="model_from_pretrained_kwargs")

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Provenance":
        """From cfg.json. Since version 6, sae-lens keeps these settings under `metadata`."""
        return cls.model_validate({**settings, **(settings.get("metadata") or {})})

    @property
    def hook(self) -> str | None:
        """The hook's names, the module's own path first, and its head if it has one."""
        name = " or ".join(filter(None, [self.hf_hook_name, self.hook_name])) or None
        return f"{name}/head={self.head}" if name and self.head is not None else name

    @property
    def is_centred(self) -> bool:
        """Whether each state had the mean of its own features taken off.

        That is what centring the writing weights does to the residual stream and to all that is added to it. It
        leaves the states inside attention and the MLP as they were.
        """
        if not (self.processing and self.processing.center_writing_weights):
            return False
        return self.hook_name is None or hook_part(self.hook_name) in RESIDUAL_STREAM + WRITTEN_TO_STREAM

    def as_trained(self, states: Tensor) -> Tensor:
        """A model's own states `[..., d]`, as the autoencoder saw them."""
        return states - states.mean(-1, keepdim=True) if self.is_centred else states

    def check(self, model: Anatomy, site: Site) -> None:
        """Refuse a site whose states are not those that the autoencoder was trained on."""
        module = model.trace.module
        is_bridge = self.hook_name in getattr(module, "hook_dict", {})
        if self.hook:
            model.check_hook(site, self.hook)
        kinds = " ".join({type(part).__name__ for part in module.modules()})
        if self.is_centred and "RMSNorm" in kinds and "LayerNorm" not in kinds:
            raise InputError(
                "This autoencoder's cfg.json has center_writing_weights, which TransformerLens ignores in a model "
                "with RMS normalisation, such as this one. Check the model. If it is right, set that to false."
            )
        folded = self.processing and self.processing.fold_value_biases
        if folded and hook_part(self.hook_name or "") in ("attn.hook_z", "attn.hook_v") and not is_bridge:
            raise InputError(
                f"This autoencoder was trained at {self.hook_name!r} with fold_value_biases, which shifts the states "
                "there. Pass the model as a TransformerLens bridge whose weights are processed in the same way."
            )
