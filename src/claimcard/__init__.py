"""Tell whether a model uses a concept or merely encodes it, and write down what may be claimed.

The names here are the public interface. Each is imported on first use, so that only the names that need
PyTorch import it. Without PyTorch, calling one of those raises an `InputError` with the install command.
"""

import ast
import pkgutil
from importlib import import_module
from typing import TYPE_CHECKING, Any

from claimcard.core.errors import MissingExtraError, Unavailable, torch_required
from claimcard.core.version import __version__ as __version__

# The one list of public names. Type checkers and editors read it as imports, and `_public_modules` reads it as text.
if TYPE_CHECKING:
    from claimcard.abstraction.alignment import alignment_search as alignment_search
    from claimcard.abstraction.causal_model import CausalModel as CausalModel
    from claimcard.abstraction.interchange import interchange_accuracy as interchange_accuracy
    from claimcard.abstraction.records import (
        AlignmentSearch as AlignmentSearch,
        InterchangeAccuracy as InterchangeAccuracy,
    )
    from claimcard.abstraction.training import interchange_training as interchange_training
    from claimcard.auditing.procedure import audit as audit, profile as profile
    from claimcard.card.card import ClaimCard as ClaimCard, load as load
    from claimcard.card.evidence import Verdict as Verdict
    from claimcard.card.findings import Profile as Profile
    from claimcard.card.repairs import Repair as Repair
    from claimcard.card.screens import Screen as Screen
    from claimcard.core.edits import Add as Add, Erase as Erase, Patch as Patch, Rescue as Rescue
    from claimcard.core.errors import InputError as InputError
    from claimcard.core.margins import Margins as Margins
    from claimcard.core.site import Site as Site
    from claimcard.core.subspace import Subspace as Subspace
    from claimcard.data.changes import ImageChange as ImageChange, WordSwap as WordSwap
    from claimcard.data.column_swap import ColumnSwap as ColumnSwap
    from claimcard.data.examples import Examples as Examples
    from claimcard.data.making import make_pairs as make_pairs
    from claimcard.data.templates import template_pairs as template_pairs
    from claimcard.gate.comparing import Difference as Difference, diff as diff
    from claimcard.gate.expectations import assert_verdict as assert_verdict
    from claimcard.geometry.arrangement import principal_angles as principal_angles, relations as relations
    from claimcard.geometry.capacity import class_manifolds as class_manifolds
    from claimcard.geometry.cka import cka as cka
    from claimcard.geometry.collapse import neural_collapse as neural_collapse
    from claimcard.geometry.dimension import intrinsic_dimension as intrinsic_dimension
    from claimcard.geometry.fits import leace as leace, mean_shift as mean_shift, probe_direction as probe_direction
    from claimcard.geometry.probes import linear_probe as linear_probe
    from claimcard.geometry.records import (
        Decoding as Decoding,
        LayerMap as LayerMap,
        Measures as Measures,
        View as View,
    )
    from claimcard.geometry.similarities import similarity as similarity
    from claimcard.layers.describing import compare as compare, view as view
    from claimcard.layers.stir import stir as stir
    from claimcard.measure.fitting import fit_subspace as fit_subspace
    from claimcard.models.subject import Subject as Subject
    from claimcard.patching.records import Scan as Scan
    from claimcard.patching.scan import scan as scan
    from claimcard.readout.basis import GeometryBasis as GeometryBasis
    from claimcard.readout.categories import CategoricalGeometry as CategoricalGeometry
    from claimcard.readout.directions import ConceptDirection as ConceptDirection, UsablePairs as UsablePairs
    from claimcard.readout.experiments import (
        context_agreement as context_agreement,
        intervene as intervene,
        leave_one_out as leave_one_out,
        measure_contexts as measure_contexts,
        orthogonality as orthogonality,
        readout_states as readout_states,
    )
    from claimcard.readout.geometry import RepresentationGeometry as RepresentationGeometry
    from claimcard.readout.hierarchy import category_hierarchy as category_hierarchy, category_vector as category_vector
    from claimcard.readout.results import (
        ContextAgreement as ContextAgreement,
        Hierarchy as Hierarchy,
        Intervention as Intervention,
        LeaveOneOut as LeaveOneOut,
        Measurement as Measurement,
        Orthogonality as Orthogonality,
    )
    from claimcard.repairing.procedure import repair as repair
    from claimcard.results import load_result as load_result
    from claimcard.sae.autoencoder import SparseAutoencoder as SparseAutoencoder
    from claimcard.sae.ranking import rank_features as rank_features
    from claimcard.sae.records import FeatureRanking as FeatureRanking
    from claimcard.sae.training import train_autoencoder as train_autoencoder
    from claimcard.screening.procedure import screen as screen
    from claimcard.steering.records import SteeringSweep as SteeringSweep
    from claimcard.steering.steering import steer as steer, steering_sweep as steering_sweep


def _public_modules() -> dict[str, str]:
    """Each name in the list above, with the module that defines it."""
    source = ast.parse(pkgutil.get_data(__name__, "__init__.py") or b"")
    listed = next(statement for statement in source.body if isinstance(statement, ast.If))
    modules = {}
    for statement in listed.body:
        assert isinstance(statement, ast.ImportFrom) and statement.module
        for alias in statement.names:
            modules[alias.name] = statement.module
    return modules


_MODULES = _public_modules()
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'claimcard' has no attribute {name!r}")
    try:
        with torch_required():
            return getattr(import_module(_MODULES[name]), name)
    except MissingExtraError as error:
        return Unavailable(name, error)


def __dir__() -> list[str]:
    return __all__
