"""Where an attention module's heads lie side by side, and how wide each is."""

from torch import nn

from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.models.huggingface import pretrained_part
from claimcard.models.survey import Firing, Survey

OUTPUT_PROJECTIONS = ("o_proj", "c_proj", "out_proj", "out_lin", "dense", "proj", "o", "wo")


def attention_sites(survey: Survey) -> list[Site]:
    """The outermost attention modules, in the order in which they run."""
    found: list[Firing] = []
    for firing in survey.firings[1:]:
        if (
            is_attention(firing.module)
            and any(firing.module.children())
            and (not found or firing.start > found[-1].end)
        ):
            found.append(firing)
    if not found:
        raise InputError("This model has no attention modules, so it has no heads. Use its sites or its neurons.")
    return [Site(f.path, call=f.call if survey.calls[id(f.module)] > 1 else None) for f in found]


def is_attention(module: nn.Module) -> bool:
    name = type(module).__name__.lower()
    return "attention" in name or "attn" in name


def before_heads_mix(survey: Survey, firing: Firing) -> tuple[Firing, str]:
    """Heads are side by side only until the output projection, so that is where an attention module's are read."""
    for other in reversed(survey.firings):
        inside = firing.start <= other.start <= firing.end and (other is firing or is_attention(firing.module))
        if inside and other.path.rpartition(".")[2] in OUTPUT_PROJECTIONS:
            return other, "input"
    return firing, "output"


def head_size(survey: Survey, firing: Firing, site: Site, width: int) -> int:
    attention: Firing | None = firing
    while attention and not is_attention(attention.module):
        attention = attention.parent
    if attention is None or isinstance(attention.module, nn.MultiheadAttention):
        raise InputError(
            f"{site.path!r} has no heads that a hook can reach. Name an attention module with an output projection "
            "of its own, or one of its projections."
        )
    config = getattr(pretrained_part(survey.module), "config", None)
    holders = [*attention.module.modules(), config]

    def stated(*names: str) -> int:
        values = (getattr(holder, name, None) for holder in holders for name in names)
        return next((value for value in values if isinstance(value, int)), 0)

    heads = stated("num_heads", "n_heads", "n_head", "num_attention_heads")
    size = stated("head_dim", "attention_head_size", "head_size", "key_value_proj_dim") or (heads and width // heads)
    if not size or width % size:
        raise InputError(f"Cannot tell the size of a head in {site.path!r}. Give that module a `head_dim` attribute.")
    if (site.head or 0) >= width // size:
        raise InputError(f"{site.path!r} has {width // size} heads. Choose one from 0 to {width // size - 1}.")
    return size
