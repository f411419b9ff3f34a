"""Every name here must keep working in every later release, so the list changes only on purpose."""

import claimcard as cc

PUBLIC = [
    "Add",
    "CategoricalGeometry",
    "ClaimCard",
    "ConceptDirection",
    "Erase",
    "Examples",
    "GeometryBasis",
    "ImageChange",
    "InputError",
    "Margins",
    "Patch",
    "RepresentationGeometry",
    "Rescue",
    "Site",
    "Subject",
    "Subspace",
    "Verdict",
    "WordSwap",
    "assert_verdict",
    "audit",
    "category_hierarchy",
    "category_vector",
    "context_agreement",
    "diff",
    "fit_subspace",
    "intervene",
    "leace",
    "leave_one_out",
    "linear_probe",
    "load",
    "make_pairs",
    "mean_shift",
    "measure_contexts",
    "orthogonality",
    "probe_direction",
    "profile",
    "readout_states",
    "template_pairs",
]


def test_the_public_names():
    assert cc.__all__ == PUBLIC
    assert all(getattr(cc, name).__name__ == name and getattr(cc, name).__doc__ for name in PUBLIC)
