"""Every name here must keep working in every later release, so the list changes only on purpose."""

import inspect

import claimcard as cc

PUBLIC = [
    "Add",
    "AlignmentSearch",
    "CategoricalGeometry",
    "CausalModel",
    "ClaimCard",
    "ColumnSwap",
    "ConceptDirection",
    "ContextAgreement",
    "Decoding",
    "Difference",
    "Erase",
    "Examples",
    "FeatureRanking",
    "GeometryBasis",
    "Hierarchy",
    "ImageChange",
    "InputError",
    "InterchangeAccuracy",
    "Intervention",
    "LayerMap",
    "LeaveOneOut",
    "Margins",
    "Measurement",
    "Measures",
    "Orthogonality",
    "Patch",
    "Profile",
    "Repair",
    "RepresentationGeometry",
    "Rescue",
    "Scan",
    "Screen",
    "Site",
    "SparseAutoencoder",
    "SteeringSweep",
    "Subject",
    "Subspace",
    "UsablePairs",
    "Verdict",
    "View",
    "WordSwap",
    "alignment_search",
    "assert_verdict",
    "audit",
    "category_hierarchy",
    "category_vector",
    "cka",
    "class_manifolds",
    "compare",
    "context_agreement",
    "diff",
    "fit_subspace",
    "interchange_accuracy",
    "interchange_training",
    "intervene",
    "intrinsic_dimension",
    "leace",
    "leave_one_out",
    "linear_probe",
    "load",
    "load_result",
    "make_pairs",
    "mean_shift",
    "measure_contexts",
    "neural_collapse",
    "orthogonality",
    "principal_angles",
    "probe_direction",
    "profile",
    "rank_features",
    "readout_states",
    "relations",
    "repair",
    "scan",
    "screen",
    "similarity",
    "steer",
    "steering_sweep",
    "stir",
    "template_pairs",
    "train_autoencoder",
    "view",
]


def test_the_public_names():
    assert cc.__all__ == PUBLIC
    assert all(getattr(cc, name).__name__ == name and getattr(cc, name).__doc__ for name in PUBLIC)


def test_what_a_public_function_returns_can_be_named():
    for function in filter(inspect.isfunction, (getattr(cc, name) for name in PUBLIC)):
        returned = inspect.signature(function).return_annotation
        if inspect.isclass(returned) and returned.__module__.startswith("claimcard"):
            assert getattr(cc, returned.__name__) is returned
