"""Sparse autoencoders, in the folder format of sae-lens."""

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
from claimcard.network.anatomy import Anatomy
from claimcard.network.subspace import Subspace
from claimcard.network.tensors import finite_tensor
from claimcard.network.tracing.hook_names import HOOK_ORIGIN, RESIDUAL_STREAM, WRITTEN_TO_STREAM, hook_part

# MERGED: What a sae-lens folder says of the states that its autoencoder was trained on.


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


CONFIG = "cfg.json"
WEIGHTS = "sae_weights.safetensors"
PER_FEATURE = {
    "standard": ("b_enc",),
    "topk": ("b_enc",),
    "jumprelu": ("b_enc", "threshold"),
    "gated": ("b_gate", "b_mag", "r_mag"),
}


class Config(BaseModel):
    """The settings that change the features. The others are kept, and saved again."""

    model_config = ConfigDict(extra="allow", frozen=True)
    architecture: Literal["standard", "topk", "jumprelu", "gated"] = "standard"
    d_in: PositiveInt
    d_sae: PositiveInt
    k: PositiveInt | None = None
    apply_b_dec_to_input: bool = True
    rescale_acts_by_decoder_norm: bool = False
    normalize_activations: Literal["none", "expected_average_only_in", "constant_norm_rescale", "layer_norm"] = "none"


def _recognised(folder: Path) -> list[str]:
    """Without a manifest, our configuration is told by its compact form. sae-lens writes spaces between the items."""
    content = content_of(folder / CONFIG)
    with suppress(ValidationError):
        if Config.model_validate_json(content).model_dump_json(exclude_unset=True).encode() == content:
            return [CONFIG, WEIGHTS]
    return []


class SparseAutoencoder:
    """A dictionary of features. Make one with `SparseAutoencoder.load` or `train_autoencoder`.

    Every method takes a model's own states. An autoencoder that was trained on centred states (sae-lens's
    `center_writing_weights`) takes each state's mean off by itself, and `reconstruct` puts it back.

    Args:
        config: The settings of a sae-lens folder.
        tensors: Its weights, by their names there.

    Attributes:
        directions: `[features, d]`, what each feature writes.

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
            raise InputError(f"The tensors {listing(wrong)} are missing, or do not fit {CONFIG}. Save it again.")
        if unknown := sorted(tensors.keys() - shapes.keys()):
            raise InputError(
                f"The tensors {listing(unknown)} are no part of a {config.architecture} autoencoder. Save it with "
                f"sae-lens 6."
            )
        if config.architecture == "topk" and not 0 < (config.k or 0) <= count:
            raise InputError(f"k is {config.k}, in a top-k autoencoder of {count} features. Give it a valid k.")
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
            folder: It holds `cfg.json` and `sae_weights.safetensors`.

        Returns:
            The autoencoder.

        Raises:
            InputError: If a file is missing or damaged, or the architecture is another.

        Examples:
            >>> cc.train_autoencoder(inputs, features=8, k=2, steps=20).save("sae")
            >>> len(cc.SparseAutoencoder.load("sae").directions)
            8
        """
        remedy = f"Pass a folder with the {CONFIG} and {WEIGHTS} that sae-lens saved."
        try:
            settings = dict(json.loads(read_text(Path(folder) / CONFIG)))
            config = Config.model_validate(_current(settings))
            return cls(config, safetensors.torch.load_file(Path(folder) / WEIGHTS))
        except InputError:
            raise
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(f"In {CONFIG}, {fault['loc'][0]!r} is wrong: {fault['msg']}. {remedy}") from error
        except (OSError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(
                f"Cannot read an autoencoder in {str(folder)!r} ({first_line(error)}). {remedy}"
            ) from error

    def save(self, folder: str | PathLike[str]) -> None:
        """Write a folder that `load` and sae-lens both read.

        Args:
            folder: It is made if need be.

        Raises:
            InputError: If the folder cannot be written to, or holds an autoencoder that claimcard did not save.

        Examples:
            >>> cc.train_autoencoder(inputs, features=8, k=2, steps=20).save("sae")
        """
        tensors = {name: tensor.contiguous() for name, tensor in self._tensors.items()}
        config = self._config.model_dump_json(exclude_unset=True).encode()
        with output_folder(Path(folder), Kind("autoencoder", (CONFIG, WEIGHTS), _recognised)) as output:
            output.write({CONFIG: config, WEIGHTS: safetensors.torch.save(tensors)})
            output.publish()

    def encode(self, states: Any) -> Tensor:
        """How active each feature is.

        Args:
            states: `[..., d]`.

        Returns:
            `[..., features]`.

        Raises:
            InputError: If the states have another width, or are not finite.

        Examples:
            >>> autoencoder = cc.train_autoencoder(inputs, features=8, k=2, steps=20)
            >>> autoencoder.encode(inputs).shape
            torch.Size([400, 8])
        """
        states = self._states(states)
        config = self._config
        weights = {name: tensor.to(states) for name, tensor in self._tensors.items()}
        normalised, _, _ = self._normalised(states)
        read = (normalised - weights["b_dec"] * config.apply_b_dec_to_input) @ weights["W_enc"]  # [..., features]
        if config.architecture == "gated":
            is_open = read + weights["b_gate"] > 0
            magnitude = (read * weights["r_mag"].exp() + weights["b_mag"]).relu()
            return is_open * magnitude
        read = (read + weights["b_enc"]) * self._lengths.to(states)
        if config.architecture == "topk":
            return keep_largest(read, config.k or 0)
        if config.architecture == "jumprelu":
            return read.relu() * (read > weights["threshold"])
        return read.relu()

    def reconstruct(self, states: Any) -> Tensor:
        """The states as their features describe them. What is left over is the reconstruction error.

        Args:
            states: `[..., d]`.

        Returns:
            `[..., d]`.

        Raises:
            InputError: If the states have another width, or are not finite.

        Examples:
            >>> autoencoder = cc.train_autoencoder(inputs, features=8, k=2, steps=20)
            >>> error = inputs - autoencoder.reconstruct(inputs)
        """
        states = self._states(states)
        _, scale, shift = self._normalised(states)
        return (self.encode(states) @ self.directions.to(states) + self._tensors["b_dec"].to(states)) * scale + shift

    def edit(self, states: Any, features: Mapping[int, Any]) -> Tensor:
        """Set some features. The reconstruction error is kept as it was.

        Args:
            states: `[..., d]`.
            features: For each feature's index, a number, or one for each state.

        Returns:
            The edited states, `[..., d]`.

        Raises:
            InputError: If an index is out of range, or a shape does not fit.

        Examples:
            >>> autoencoder = cc.train_autoencoder(inputs, features=8, k=2, steps=20)
            >>> without_first = autoencoder.edit(inputs, {0: 0.0})
        """
        states = self._states(states)
        chosen = self._indices(features)
        now = self.encode(states)[..., chosen]
        wanted = [finite_tensor(value, "A feature's value").to(states) for value in features.values()]
        if any(value.shape not in ((), states.shape[:-1]) for value in wanted):
            raise InputError(f"Give each feature one value, or {list(states.shape[:-1])} with one for each state.")
        change = torch.stack([value.expand(states.shape[:-1]) for value in wanted], -1) - now
        _, scale, _ = self._normalised(states)
        return states + change @ self.directions[chosen].to(states) * scale

    def subspace(self, features: int | Iterable[int]) -> Subspace:
        """Some features as a candidate: read by their encoder weights, and written along their directions.

        If the autoencoder names its hook, the subspace is refused at any other site until you call `transfer`.

        Args:
            features: A feature's index, or several.

        Returns:
            A subspace with one dimension for each feature.

        Raises:
            InputError: If an index is out of range, or the features are dead or depend on one another.

        Examples:
            >>> autoencoder = cc.train_autoencoder(inputs, features=8, k=2, steps=20)
            >>> autoencoder.subspace([0, 1]).rank
            2
        """
        chosen = self._indices(features if isinstance(features, Iterable) else [features])
        read = self._tensors["W_enc"][:, chosen].double()  # [d, features]
        write = self.directions[chosen].T.double()
        if self._provenance.is_centred or self._config.normalize_activations == "layer_norm":
            read = read - read.mean(0)  # Reading a centred state is reading the raw one with centred weights.
        read = torch.nn.functional.normalize(read, dim=0)
        write = torch.nn.functional.normalize(write, dim=0)
        if torch.linalg.svdvals(write.T @ read)[-1] < 1e-4:
            raise InputError(f"The features {listing(chosen)} are dead, or depend on one another. Choose others.")
        centre = self._tensors["b_dec"].double()
        # Features overlap, so the readers are mixed until each sees only its own direction.
        subspace = Subspace(read @ torch.linalg.inv(write.T @ read), write, centre)
        hook = self._provenance.hook
        return subspace.marked("features", hook and HOOK_ORIGIN + hook)

    def _indices(self, features: Iterable[int]) -> list[int]:
        chosen = [int(index) for index in features]
        if not chosen or not 0 <= min(chosen) <= max(chosen) < len(self.directions):
            raise InputError(f"The features are {chosen!s:.60}. Give indices from 0 to {len(self.directions) - 1}.")
        return chosen

    def _states(self, states: Any) -> Tensor:
        tensor = finite_tensor(states, "states")
        if tensor.shape[-1:] != (self._config.d_in,):
            raise InputError(
                f"The states are {list(tensor.shape)}, and this autoencoder takes {self._config.d_in} features. Use "
                f"the site that it was trained on."
            )
        return tensor

    def _normalised(self, states: Tensor) -> tuple[Tensor, Tensor | float, Tensor | float]:
        """The encoder's input, and the scale and shift that the decoder's result gets."""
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
    """Where the autoencoder was trained, and on what states."""
    return autoencoder._provenance


def keep_largest(values: Tensor, k: int) -> Tensor:
    largest, where = values.topk(k)
    return torch.zeros_like(values).scatter(-1, where, largest.relu())


def _current(settings: dict[str, Any]) -> dict[str, Any]:
    """Before version 6, sae-lens named top-k as an activation function, and normalisation could be a flag."""
    function = settings.get("activation_fn_str", settings.get("activation_fn", "relu"))
    if function == "topk":
        settings |= {"architecture": "topk", "k": (settings.get("activation_fn_kwargs") or {}).get("k")}
    elif function != "relu":
        raise InputError(f"This autoencoder's activation is {function!r}. Use one with ReLU or top-k.")
    if not isinstance(normalised := settings.get("normalize_activations", "none"), str):
        settings["normalize_activations"] = "expected_average_only_in" if normalised else "none"
    return settings
