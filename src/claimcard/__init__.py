"""Tell whether a model uses a concept or merely encodes it, and write down what may be claimed.

The names here are the public interface. Each is imported on first use, so that only the names that need
PyTorch import it. Without PyTorch, calling one of those raises an `InputError` with the install command.
"""

import ast
import pkgutil
from importlib import import_module
from typing import TYPE_CHECKING, Any

from claimcard.core.constants import __version__ as __version__
from claimcard.core.errors import MissingExtraError, Unavailable, torch_required

# The one list of public names. Type checkers and editors read it as imports, and `_public_modules` reads it as text.
if TYPE_CHECKING:
    from claimcard.core.errors import InputError as InputError
    from claimcard.core.site import Site as Site
    from claimcard.data.examples import Examples as Examples
    from claimcard.data.pairs.changes import ImageChange as ImageChange, WordSwap as WordSwap
    from claimcard.data.pairs.column_swap import ColumnSwap as ColumnSwap
    from claimcard.data.pairs.judging import judge_pairs as judge_pairs
    from claimcard.data.pairs.make import make_pairs as make_pairs
    from claimcard.data.pairs.templates import template_pairs as template_pairs
    from claimcard.evidence.card.card import ClaimCard as ClaimCard, load as load
    from claimcard.evidence.card.findings import Profile as Profile
    from claimcard.evidence.measurements import Verdict as Verdict
    from claimcard.evidence.options import Margins as Margins
    from claimcard.evidence.probes import Decoding as Decoding, linear_probe as linear_probe
    from claimcard.mechanism.fits import (
        fit_subspace as fit_subspace,
        leace as leace,
        mean_shift as mean_shift,
        probe_direction as probe_direction,
    )
    from claimcard.mechanism.patching.result import Scan as Scan
    from claimcard.mechanism.patching.scan import scan as scan
    from claimcard.mechanism.sae.autoencoder import SparseAutoencoder as SparseAutoencoder
    from claimcard.mechanism.sae.ranking import rank_features as rank_features
    from claimcard.mechanism.sae.result import FeatureRanking as FeatureRanking
    from claimcard.mechanism.sae.training import train_autoencoder as train_autoencoder
    from claimcard.model.endpoint.endpoint import Endpoint as Endpoint
    from claimcard.model.recorded import Recorded as Recorded
    from claimcard.model.subject import Subject as Subject
    from claimcard.network.edits import Add as Add, Erase as Erase, Patch as Patch, Rescue as Rescue
    from claimcard.network.subspace import Subspace as Subspace
    from claimcard.research.abstraction.alignment import alignment_search as alignment_search
    from claimcard.research.abstraction.causal_model import CausalModel as CausalModel
    from claimcard.research.abstraction.interchange import (
        interchange_accuracy as interchange_accuracy,
        interchange_training as interchange_training,
    )
    from claimcard.research.abstraction.results import (
        AlignmentSearch as AlignmentSearch,
        InterchangeAccuracy as InterchangeAccuracy,
    )
    from claimcard.research.circuits.procedure import circuit as circuit
    from claimcard.research.circuits.result import Circuit as Circuit
    from claimcard.research.geometry.arrangement import (
        intrinsic_dimension as intrinsic_dimension,
        principal_angles as principal_angles,
        relations as relations,
    )
    from claimcard.research.geometry.layers import compare as compare, stir as stir, view as view
    from claimcard.research.geometry.manifolds import (
        class_manifolds as class_manifolds,
        neural_collapse as neural_collapse,
    )
    from claimcard.research.geometry.results import (
        LayerMap as LayerMap,
        Measures as Measures,
        View as View,
    )
    from claimcard.research.geometry.similarity import cka as cka, similarity as similarity
    from claimcard.research.readout.adapters import GeometryBasis as GeometryBasis
    from claimcard.research.readout.directions import ConceptDirection as ConceptDirection, UsablePairs as UsablePairs
    from claimcard.research.readout.experiments import (
        context_agreement as context_agreement,
        intervene as intervene,
        leave_one_out as leave_one_out,
        measure_contexts as measure_contexts,
        orthogonality as orthogonality,
        readout_states as readout_states,
    )
    from claimcard.research.readout.geometry import RepresentationGeometry as RepresentationGeometry
    from claimcard.research.readout.hierarchy import (
        category_hierarchy as category_hierarchy,
        category_vector as category_vector,
    )
    from claimcard.research.readout.metric import CategoricalGeometry as CategoricalGeometry
    from claimcard.research.readout.results import (
        ContextAgreement as ContextAgreement,
        Hierarchy as Hierarchy,
        Intervention as Intervention,
        LeaveOneOut as LeaveOneOut,
        Measurement as Measurement,
        Orthogonality as Orthogonality,
    )
    from claimcard.research.steering.result import SteeringSweep as SteeringSweep
    from claimcard.research.steering.steering import steer as steer, steering_sweep as steering_sweep
    from claimcard.workflows.audit.procedure import audit as audit, profile as profile
    from claimcard.workflows.diff.procedure import Difference as Difference, diff as diff
    from claimcard.workflows.gate.expectations import assert_verdict as assert_verdict
    from claimcard.workflows.monitor.procedure import monitor as monitor
    from claimcard.workflows.monitor.result import Monitor as Monitor
    from claimcard.workflows.repair.procedure import repair as repair
    from claimcard.workflows.repair.result import Repair as Repair
    from claimcard.workflows.results import load_result as load_result
    from claimcard.workflows.screen.procedure import screen as screen
    from claimcard.workflows.screen.result import Screen as Screen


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
