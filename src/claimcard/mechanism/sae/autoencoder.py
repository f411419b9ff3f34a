"""Sparse autoencoders in the sae-lens folder format, and the checks that one matches the site where it is used."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError
from torch import Tensor

from claimcard.core.errors import InputError, first_line, listing
from claimcard.core.files import content_of, read_text
from claimcard.core.output_folder import Kind, output_folder
from claimcard.core.site import Site
from claimcard.mechanism.sae.settings import check_settings, upgrade_settings
from claimcard.network.anatomy import NetworkFacts
from claimcard.network.subspace import Subspace
from claimcard.network.tensors import finite_tensor
from claimcard.network.tracing.hook_names import HOOK_ORIGIN, RESIDUAL_STREAM, WRITTEN_TO_STREAM, hook_part

CONFIG = "cfg.json"
WEIGHTS = "sae_weights.safetensors"
PER_FEATURE = {
    "standard": ("b_enc",),
    "topk": ("b_enc",),
    "jumprelu": ("b_enc", "threshold"),
    "gated": ("b_gate", "b_mag", "r_mag"),
}


class WeightProcessing(BaseModel):
    """How TransformerLens processed the model's weights. sae-lens applies only what the folder specifies."""

    center_writing_weights: bool | None = None
    fold_value_biases: bool | None = None


class Provenance(BaseModel):
    """The hook and the weight processing that the training activations came from. Every field is optional."""

    model_config = ConfigDict(frozen=True)
    hook_name: str | None = Field(None, validation_alias=AliasChoices("hook_name", "hook_point"))
    head: NonNegativeInt | None = Field(None, validation_alias=AliasChoices("hook_head_index", "hook_point_head_index"))
    hf_hook_name: str | None = None
    processing: WeightProcessing | None = Field(None, validation_alias="model_from_pretrained_kwargs")

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Provenance":
        """Parse the contents of cfg.json. From version 6, sae-lens stores these settings under `metadata`."""
        return cls.model_validate({**settings, **(settings.get("metadata") or {})})

    @property
    def hook(self) -> str | None:
        """The hook's names (the module path first), followed by its head if it has one."""
        name = " or ".join(filter(None, [self.hf_hook_name, self.hook_name])) or None
        return f"{name}/head={self.head}" if name and self.head is not None else name

    @property
    def is_centred(self) -> bool:
        """Whether each training activation had its mean over features subtracted.

        Centring the writing weights has this effect on the residual stream and on everything added to it. Activations
        inside attention and the MLP are unchanged.
        """
        if not (self.processing and self.processing.center_writing_weights):
            return False
        return self.hook_name is None or hook_part(self.hook_name) in RESIDUAL_STREAM + WRITTEN_TO_STREAM

    def as_trained(self, states: Tensor) -> Tensor:
        """Convert a model's raw activations `[..., d]` to the form that the autoencoder was trained on."""
        return states - states.mean(-1, keepdim=True) if self.is_centred else states

    def check(self, model: NetworkFacts, site: Site) -> None:
        """Raise an error if the site's activations are not those that the autoencoder was trained on."""
        module = model.trace.module
        is_bridge = self.hook_name in getattr(module, "hook_dict", {})
        if self.hook:
            model.check_hook(site, self.hook)
        kinds = " ".join({type(part).__name__ for part in module.modules()})
        if self.is_centred and "RMSNorm" in kinds and "LayerNorm" not in kinds:
            raise InputError(
                "This autoencoder's cfg.json has center_writing_weights, which TransformerLens ignores in a model with "
                "RMS normalisation, such as this one. If this is the right model, set center_writing_weights to false."
            )
        folded = self.processing and self.processing.fold_value_biases
        if folded and hook_part(self.hook_name or "") in ("attn.hook_z", "attn.hook_v") and not is_bridge:
            raise InputError(
                f"This autoencoder was trained at {self.hook_name!r} with fold_value_biases, which shifts the "
                "activations there. Pass the model as a TransformerLens bridge whose weights are processed in the same "
                "way."
            )


class Config(BaseModel):
    """The settings that affect the features. The others that `check_settings` accepts are saved unchanged."""

    model_config = ConfigDict(extra="allow", frozen=True)
    architecture: Literal["standard", "topk", "jumprelu", "gated"] = "standard"
    d_in: PositiveInt
    d_sae: PositiveInt
    k: PositiveInt | None = None
    apply_b_dec_to_input: bool = True
    rescale_acts_by_decoder_norm: bool = False
    normalize_activations: Literal["none", "expected_average_only_in", "constant_norm_rescale", "layer_norm"] = "none"


def _recognise_saved_files(folder: Path) -> list[str]:
    """Recognise a folder that claimcard saved without a manifest: its JSON is compact, whereas sae-lens adds spaces."""
    content = content_of(folder / CONFIG)
    with suppress(ValidationError):
        if Config.model_validate_json(content).model_dump_json(exclude_unset=True).encode() == content:
            return [CONFIG, WEIGHTS]
    return []


class SparseAutoencoder:
    """A dictionary of features. Create one with `SparseAutoencoder.load` or `train_autoencoder`.

    Every method accepts a model's raw activations. An autoencoder that was trained on centred activations (sae-lens's
    `center_writing_weights`) subtracts each row's mean itself, and `reconstruct` adds it back.

    Args:
        config: The settings of a sae-lens folder.
        tensors: The weights, under their sae-lens names.

    Attributes:
        directions: `[features, d]`, each feature's decoder direction.

    Raises:
        InputError: If the tensors do not fit the settings.

    Examples:
        >>> autoencoder = cc.train_autoencoder(inputs, features=8, k=2, steps=20)
        >>> autoencoder.directions.shape
        torch.Size([8, 4])
    """

    def __init__(self, config: Config, tensors: Mapping[str, Tensor]) -> None:
        width, count = config.d_in, config.d_sae
        shapes = {"W_enc": (width, count), "W_dec": (count, width), "b_dec": (width,)}
        shapes |= dict.fromkeys(PER_FEATURE[config.architecture], (count,))
        if wrong := [name for name, shape in shapes.items() if name not in tensors or tensors[name].shape != shape]:
            raise InputError(
                f"The tensors {listing(wrong)} are missing or do not fit {CONFIG}. Save the autoencoder again."
            )
        if unknown := sorted(tensors.keys() - shapes.keys()):
            raise InputError(
                f"The tensors {listing(unknown)} are not part of a {config.architecture} autoencoder. Save it with "
                "sae-lens 6."
            )
        if config.architecture == "topk" and not 0 < (config.k or 0) <= count:
            raise InputError(
                f"k is {config.k}, but this top-k autoencoder has {count} features. Set k between 1 and {count}."
            )
        self._config = config
        self._tensors = {name: finite_tensor(tensors[name], name) for name in shapes}
        self._provenance = Provenance.of(config.model_extra or {})
        self._lengths = torch.ones(count)
        if config.architecture == "topk" and config.rescale_acts_by_decoder_norm:
            self._lengths = self._tensors["W_dec"].norm(dim=1)
        self.directions = self._tensors["W_dec"] / self._lengths[:, None]

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> "SparseAutoencoder":
        """Read a sae-lens folder: standard, top-k, JumpReLU or gated.

        Args:
            folder: A folder that contains `cfg.json` and `sae_weights.safetensors`.

        Returns:
            The autoencoder.

        Raises:
            InputError: If a file is missing or damaged, or the architecture or a setting is not supported.

        Examples:
            >>> cc.train_autoencoder(inputs, features=8, k=2, steps=20).save("sae")
            >>> len(cc.SparseAutoencoder.load("sae").directions)
            8
        """
        remedy = f"Pass a folder with the {CONFIG} and {WEIGHTS} that sae-lens saved."
        try:
            settings = dict(json.loads(read_text(Path(folder) / CONFIG)))
            config = Config.model_validate(upgrade_settings(settings))
            check_settings(config.model_extra or {})
            return cls(config, safetensors.torch.load_file(Path(folder) / WEIGHTS))
        except InputError:
            raise
        except ValidationError as error:
            first_error = error.errors()[0]
            raise InputError(
                f"In {CONFIG}, {first_error['loc'][0]!r} is invalid: {first_error['msg']}. {remedy}"
            ) from error
        except (OSError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(
                f"Cannot read an autoencoder in {str(folder)!r} ({first_line(error)}). {remedy}"
            ) from error

    def save(self, folder: str | PathLike[str]) -> None:
        """Write a folder that `load` and sae-lens both read.

        Args:
            folder: The destination, which is created if necessary.

        Raises:
            InputError: If the folder cannot be written to, or holds an autoencoder that claimcard did not save.

        Examples:
            >>> cc.train_autoencoder(inputs, features=8, k=2, steps=20).save("sae")
        """
        tensors = {name: tensor.contiguous() for name, tensor in self._tensors.items()}
        config = self._config.model_dump_json(exclude_unset=True).encode()
        with output_folder(Path(folder), Kind("autoencoder", (CONFIG, WEIGHTS), _recognise_saved_files)) as output:
            output.write({CONFIG: config, WEIGHTS: safetensors.torch.save(tensors)})
            output.publish()

    def encode(self, states: Any) -> Tensor:
        """Compute the feature activations.

        Args:
            states: The model's activations, `[..., d]`.

        Returns:
            `[..., features]`.

        Raises:
            InputError: If the activations have the wrong width, or are not finite.

        Examples:
            >>> autoencoder = cc.train_autoencoder(inputs, features=8, k=2, steps=20)
            >>> autoencoder.encode(inputs).shape
            torch.Size([400, 8])
        """
        states = self._validate_states(states)
        config = self._config
        weights = {name: tensor.to(states) for name, tensor in self._tensors.items()}
        normalised, _, _ = self._normalise(states)
        pre_activations = (normalised - weights["b_dec"] * config.apply_b_dec_to_input) @ weights[
            "W_enc"
        ]  # [..., features]
        if config.architecture == "gated":
            is_open = pre_activations + weights["b_gate"] > 0
            magnitude = (pre_activations * weights["r_mag"].exp() + weights["b_mag"]).relu()
            return is_open * magnitude
        pre_activations = (pre_activations + weights["b_enc"]) * self._lengths.to(states)
        if config.architecture == "topk":
            return keep_largest(pre_activations, config.k or 0)
        if config.architecture == "jumprelu":
            return pre_activations.relu() * (pre_activations > weights["threshold"])
        return pre_activations.relu()

    def reconstruct(self, states: Any) -> Tensor:
        """Encode and decode activations. The difference from the input is the reconstruction error.

        Args:
            states: The model's activations, `[..., d]`.

        Returns:
            `[..., d]`.

        Raises:
            InputError: If the activations have the wrong width, or are not finite.

        Examples:
            >>> autoencoder = cc.train_autoencoder(inputs, features=8, k=2, steps=20)
            >>> error = inputs - autoencoder.reconstruct(inputs)
        """
        states = self._validate_states(states)
        _, scale, shift = self._normalise(states)
        return (self.encode(states) @ self.directions.to(states) + self._tensors["b_dec"].to(states)) * scale + shift

    def edit(self, states: Any, features: Mapping[int, Any]) -> Tensor:
        """Set the values of some features, preserving the reconstruction error.

        Args:
            states: The model's activations, `[..., d]`.
            features: A mapping from feature index to its new value: one number, or one per row.

        Returns:
            The edited activations, `[..., d]`.

        Raises:
            InputError: If an index is out of range, or a shape does not fit.

        Examples:
            >>> autoencoder = cc.train_autoencoder(inputs, features=8, k=2, steps=20)
            >>> without_first = autoencoder.edit(inputs, {0: 0.0})
        """
        states = self._validate_states(states)
        chosen = self._validate_indices(features)
        current = self.encode(states)[..., chosen]
        targets = [finite_tensor(value, "A feature's value").to(states) for value in features.values()]
        if any(value.shape not in ((), states.shape[:-1]) for value in targets):
            raise InputError(f"Give each feature one value, or one per row with shape {list(states.shape[:-1])}.")
        change = torch.stack([value.expand(states.shape[:-1]) for value in targets], -1) - current
        _, scale, _ = self._normalise(states)
        return states + change @ self.directions[chosen].to(states) * scale

    def subspace(self, features: int | Iterable[int]) -> Subspace:
        """Return features as a candidate subspace that reads with their encoder weights and writes with their decoder.

        If the autoencoder names its hook, the subspace is rejected at any other site until you call `transfer`.

        Args:
            features: A feature's index, or several.

        Returns:
            A subspace with one dimension for each feature.

        Raises:
            InputError: If an index is out of range, or the features are dead or linearly dependent.

        Examples:
            >>> autoencoder = cc.train_autoencoder(inputs, features=8, k=2, steps=20)
            >>> autoencoder.subspace([0, 1]).rank
            2
        """
        chosen = self._validate_indices(features if isinstance(features, Iterable) else [features])
        read = self._tensors["W_enc"][:, chosen].double()  # [d, features]
        write = self.directions[chosen].T.double()
        if self._provenance.is_centred or self._config.normalize_activations == "layer_norm":
            read = read - read.mean(0)  # Centring the weights is equivalent to centring the activations.
        read = torch.nn.functional.normalize(read, dim=0)
        write = torch.nn.functional.normalize(write, dim=0)
        if torch.linalg.svdvals(write.T @ read)[-1] < 1e-4:
            raise InputError(f"The features {listing(chosen)} are dead or linearly dependent. Choose others.")
        centre = self._tensors["b_dec"].double()
        # Features are not orthogonal, so transform the read vectors to make each respond only to its own direction.
        subspace = Subspace(read @ torch.linalg.inv(write.T @ read), write, centre)
        hook = self._provenance.hook
        return subspace.marked("features", hook and HOOK_ORIGIN + hook)

    def _validate_indices(self, features: Iterable[int]) -> list[int]:
        chosen = [int(index) for index in features]
        if not chosen or not 0 <= min(chosen) <= max(chosen) < len(self.directions):
            raise InputError(f"The features are {chosen!s:.60}. Give indices from 0 to {len(self.directions) - 1}.")
        return chosen

    def _validate_states(self, states: Any) -> Tensor:
        tensor = finite_tensor(states, "states")
        if tensor.shape[-1:] != (self._config.d_in,):
            raise InputError(
                f"The activations have shape {list(tensor.shape)}, but this autoencoder takes {self._config.d_in} "
                "features. Use the site that it was trained on."
            )
        return tensor

    def _normalise(self, states: Tensor) -> tuple[Tensor, Tensor | float, Tensor | float]:
        """Return the encoder's input, and the scale and shift to apply to the decoder's output."""
        centred = self._provenance.as_trained(states)
        mean = states - centred
        if self._config.normalize_activations == "constant_norm_rescale":
            scale = centred.norm(dim=-1, keepdim=True).clamp_min(1e-30) / states.shape[-1] ** 0.5
            return centred / scale, scale, mean
        if self._config.normalize_activations == "layer_norm":
            scale = states.std(-1, keepdim=True)
            shift = states.mean(-1, keepdim=True)
            return (states - shift) / (scale + 1e-5), scale, shift
        return centred, 1.0, mean


def provenance_of(autoencoder: SparseAutoencoder) -> Provenance:
    """Return the hook and the weight processing that the autoencoder was trained with."""
    return autoencoder._provenance


def keep_largest(values: Tensor, k: int) -> Tensor:
    largest, where = values.topk(k)
    return torch.zeros_like(values).scatter(-1, where, largest.relu())
