"""Tables that map the names stored by earlier releases to the current names.

Overlays and checkpoints store `_target_` paths and constructor parameters. Renaming either needs an entry here.
"""

from collections.abc import Mapping
from typing import Any

from .errors import InputError
from .utils.config import map_components

# Stored `_target_` path -> current path.
TARGETS = {
    "scripts.segmenting.network.NaviAirwayNet": "scripts.networks.NaviAirwayNet",
    "scripts.segmenting.recurrent.with_recurrent_layers": "scripts.networks.with_recurrent_layers",
    "scripts.segmenting.windows.WindowSampler": "scripts.networks.WindowSampler",
    "scripts.segmenting.windows.PercentileWindowSampler": "scripts.networks.PercentileWindowSampler",
    "scripts.segmenting.inferer.TreeFollowingInferer": "scripts.inferers.TreeFollowingInferer",
    "scripts.segmenting.trachea.TracheaFinder": "scripts.segmentation.TracheaFinder",
    "scripts.segmenting.leaks.LeakGuard": "scripts.segmentation.LeakGuard",
    "scripts.segmenting.connectivity.ConnectTreed": "scripts.transforms.ReconnectBranchesd",
    "scripts.segmenting.scan_grid.ToScanGridd": "scripts.transforms.ResampleToNativeGridd",
    "scripts.segmenting.cautions.Cautiond": "scripts.transforms.CheckQualityd",
    "scripts.reading.transform.ReadScand": "scripts.transforms.ReadScand",
    "scripts.planning.transform.CheckTargetsd": "scripts.transforms.CheckTargetsd",
    "scripts.planning.transform.Roadmapd": "scripts.transforms.BuildRoadmapd",
    "scripts.writing.results.WriteResultsd": "scripts.transforms.SaveImageResultsd",
    "scripts.tree.tracing.Tracer": "scripts.tree.Tracer",
    "scripts.tree.naming.Namer": "scripts.tree.Namer",
    "scripts.planning.routes.Planner": "scripts.planning.Planner",
    "scripts.segmenting.weights.WeightsLoader": "scripts.handlers.WeightsLoader",
    "scripts.ranks.own_device": "scripts.utils.distributed.get_local_device",
    "scripts.commands.edge.usable_device": "scripts.utils.distributed.resolve_device",
    "scripts.learning.augmentation.RandBlurd": "scripts.transforms.RandBlurd",
    "scripts.learning.augmentation.RandGraftd": "scripts.transforms.RandGraftd",
    "scripts.learning.augmentation.RandHeartbeatd": "scripts.transforms.RandHeartbeatd",
    "scripts.learning.augmentation.RandLungDensityd": "scripts.transforms.RandLungDensityd",
    "scripts.learning.augmentation.RandMotiond": "scripts.transforms.RandMotiond",
    "scripts.learning.augmentation.RandRescand": "scripts.transforms.RandRescand",
    "scripts.learning.augmentation.RandShrinkd": "scripts.transforms.RandShrinkd",
    "scripts.learning.augmentation.RandSpiked": "scripts.transforms.RandSpiked",
    "scripts.learning.losses.BronchioleSensitiveLoss": "scripts.losses.BronchioleSensitiveLoss",
    "scripts.learning.losses.DiceLoss": "scripts.losses.DiceLoss",
    "scripts.learning.losses.RadialDistanceLoss": "scripts.losses.RadialDistanceLoss",
    "scripts.learning.losses.ThinAirwayCrossEntropy": "scripts.losses.ThinAirwayCrossEntropyLoss",
    "scripts.learning.losses.WeightedSum": "scripts.losses.WeightedSumLoss",
    "scripts.learning.losses.needs_radial_map": "scripts.losses.needs_radial_map",
    "scripts.learning.optimiser.ConvolutionMuon": "scripts.optimizers.ConvolutionMuon",
    "scripts.learning.optimiser.rise_and_fall": "scripts.optimizers.create_warmup_linear_scheduler",
    "scripts.learning.checkpoints.case_marks": "scripts.data.describe_cases",
    "scripts.learning.cuboids.Schedule": "scripts.data.SamplingSchedule",
    "scripts.learning.datasets.evaluation_cases": "scripts.data.find_evaluation_cases",
    "scripts.learning.datasets.split_cases": "scripts.data.split_cases",
    "scripts.learning.datasets.unlabelled_cases": "scripts.data.find_unlabeled_cases",
    "scripts.learning.history.history_of": "scripts.data.read_history",
    "scripts.learning.labellers.CarefulLabeller": "scripts.data.TreeLabeler",
    "scripts.learning.labellers.PlainLabeller": "scripts.data.ThresholdLabeler",
    "scripts.learning.patches.FreshNumbers": "scripts.data.EpochOffsetSampler",
    "scripts.learning.patches.Patches": "scripts.data.PatchDataset",
    "scripts.learning.patches.Simulator": "scripts.data.SimulatedPatchSource",
    "scripts.learning.pseudo_label.PseudoLabel": "scripts.data.PseudoLabelBuilder",
    "scripts.learning.store.ScanStore": "scripts.data.ScanStore",
    "scripts.learning.normalisation.FreezeNormalisation": "scripts.handlers.FreezeBatchNormHandler",
    "scripts.learning.parallel.AgreeOnStatistics": "scripts.handlers.BroadcastBuffersHandler",
    "scripts.learning.parallel.ShareCores": "scripts.handlers.ThreadLimitHandler",
    "scripts.learning.parallel.across_ranks": "scripts.handlers.wrap_distributed",
    "scripts.learning.patches.TellLoaderTheEpoch": "scripts.handlers.SetEpochHandler",
    "scripts.learning.teacher.Teacher": "scripts.handlers.TeacherStudentHandler",
}

# Current `_target_` path -> {stored parameter -> current parameter, or None if it no longer exists}.
PARAMETERS: dict[str, dict[str, str | None]] = {
    "scripts.inferers.TreeFollowingInferer": {"twig_look_ahead_mm": "terminal_look_ahead_mm"},
    "scripts.segmentation.TracheaFinder": {
        "typical_area_mm2": "min_median_area_mm2",
        "sure_length_mm": "unambiguous_length_mm",
        "sure_radius_mm": "unambiguous_radius_mm",
        "midline_mm": "max_midline_offset_mm",
        "min_tissue_share": "min_tissue_fraction",
        "min_reach_mm": "min_lateral_extent_mm",
    },
    "scripts.segmentation.LeakGuard": {
        "swelling_mm": "min_bulge_radius_mm",
        "swelling_ratio": "min_bulge_ratio",
        "dead_end_mm": "max_bulge_length_mm",
        "step_back_mm": "neck_search_mm",
    },
    "scripts.transforms.ReconnectBranchesd": {
        "key": "keys",
        "tree_key": None,
        "min_piece_mm": "min_component_mm",
        "plug_mm": "max_gap_mm",
        **dict.fromkeys(["search_mm", "threshold_step", "lowest_threshold", "blind_piece_mm", "subtree_mm"]),
        "thin_mm": "thin_slice_mm",
    },
    "scripts.transforms.ResampleToNativeGridd": {"key": "keys", "tree_key": None, "image_key": None},
    "scripts.transforms.CheckQualityd": {
        "key": "keys",
        "thick_mm": "max_slice_mm",
        "cut_off_cm2": "min_truncated_area_cm2",
        "short_tree_mm": "max_median_distance_mm",
        "lobe_share": "min_lobe_fraction",
    },
    "scripts.tree.Tracer": {
        "min_tree_share": "min_tree_fraction",
        "max_wall_per_mm": "max_wall_density_per_mm",
        "same_fork_radii": "junction_merge_radii",
        "same_fork_mm": "junction_merge_mm",
        "highest_bronchus_mm": "max_bronchus_height_mm",
    },
    "scripts.tree.Namer": {
        "stem_reward": "lobe_reward",
        "heading_deg": "direction_std_deg",
        "territory_deg": "territory_std_deg",
        "share_spread": "log_fraction_std",
        "calibre_spread": "log_diameter_std",
        "extra_cost": "duplicate_cost",
        "stray_cost": "unassigned_cost",
        "odd_trunk_cost": "atypical_trunk_cost",
        "pose_deg": "rotation_std_deg",
        "displaced_deg": "displaced_rotation_std_deg",
        "least_fit": "min_lung_score",
    },
    "scripts.planning.Planner": {
        "apart_mm": "min_divergence_mm",
        "detour_mm": "max_extra_distance_mm",
        "far_mm": "far_threshold_mm",
        "bend_mm": "bend_chord_mm",
    },
    "scripts.transforms.CheckTargetsd": {"image_key": None},
    "scripts.transforms.BuildRoadmapd": {"key": "keys", "wanted": "always_trace", "required": "require_tree"},
    "scripts.transforms.SaveImageResultsd": {"key": "keys", "image_key": None},
    "scripts.transforms.RandGraftd": {"max_twigs": "max_branches"},
    "scripts.transforms.RandMotiond": {"max_share": "max_fraction"},
    "scripts.losses.ThinAirwayCrossEntropyLoss": {"box": "kernel_size"},
    "scripts.optimizers.create_warmup_linear_scheduler": {"rising_share": "warmup_fraction"},
    "scripts.data.split_cases": {"earlier": "previous_training"},
    "scripts.data.find_unlabeled_cases": {"labelled": "labeled"},
    "scripts.data.EpochOffsetSampler": {"per_epoch": "samples_per_epoch"},
    "scripts.data.ScanStore": {"folder": "output_dir", "size": "patch_size"},
    "scripts.data.TreeLabeler": {"mirrored": "flip_tta", "connect": None},
    "scripts.data.PseudoLabelBuilder": {
        "sure": "foreground_threshold",
        "doubtful": "candidate_threshold",
        "min_stray_mm": "min_candidate_mm",
        "near_mm": "max_distance_mm",
        "past_tips_mm": "tip_margin_mm",
        "beside_mm": "air_margin_mm",
        "border": "boundary_fraction",
    },
    "scripts.handlers.TeacherStudentHandler": {"labeller": "labeler", "patches": "dataset"},
}

# Stored `_target_` path -> the parameters that its replacement additionally requires.
ADDED_PARAMETERS: dict[str, dict[str, str]] = {
    **{path: {"keys": "image"} for path in TARGETS if path.startswith("scripts.learning.augmentation.")},
    "scripts.learning.labellers.CarefulLabeller": {"reconnector": "$@connectivity.reconnector"},
    "scripts.segmenting.weights.WeightsLoader": {"context": "@context"},
}

# Stored key -> current key, in each entry of the `mix` of a `SimulatedPatchSource`.
MIX_KEYS = {"share": "fraction", "off_centre": "max_center_shift"}

# Config id that nothing refers to any more -> the id that replaces it.
REMOVED_IDS = {
    "command": "workflow",
    "check_options": "run",
    "check_settings": "prerequisites",
    "check_fit": "prerequisites",
    "score_network": "validate::evaluator",
}

# Stored name -> current name, for the keys of a checkpoint's "fixed" settings and for the class name under "loss".
FIXED_SETTING_KEYS = {
    "training cases": "training_cases",
    "validation cases": "validation_cases",
    "unlabelled cases": "unlabeled_cases",
    "network and window changes": "inference_overlay",
}
LOSS_CLASS_NAMES = {"WeightedSum": "WeightedSumLoss", "ThinAirwayCrossEntropy": "ThinAirwayCrossEntropyLoss"}


def migrate_config(config: Any) -> Any:
    """Return a copy of a config, or of a part of a config, with stored `_target_` paths and parameters renamed.

    The paths must start with `scripts.`. A stored parameter takes precedence over its replacement in the same
    component: both occur only when an overlay has been merged onto the bundle's default.

    Raises:
        InputError: if `config` sets one of the `REMOVED_IDS`, which would otherwise be ignored.
    """
    for id, replacement in REMOVED_IDS.items():
        if isinstance(config, dict) and id in config:
            raise InputError(f"{id}: this config id no longer exists; port the overlay that sets it to {replacement}")
    return map_components(config, _migrate_component)


def migrate_fixed_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a checkpoint's "fixed" settings with current keys, loss class name and `_target_` paths."""
    migrated = migrate_config(_rename_keys(settings, FIXED_SETTING_KEYS))
    if migrated.get("loss") in LOSS_CLASS_NAMES:
        migrated["loss"] = LOSS_CLASS_NAMES[migrated["loss"]]
    return migrated


def _migrate_component(component: dict[str, Any]) -> dict[str, Any]:
    stored_target = component["_target_"]
    if stored_target == "scripts.commands.edge.or_exit":  # a wrapper that called its `step`
        return {name: value for name, value in component["step"].items() if name != "_mode_"}
    target = TARGETS.get(stored_target, stored_target)
    migrated = ADDED_PARAMETERS.get(stored_target, {}) | _rename_keys(component, PARAMETERS.get(target, {}))
    if target == "scripts.data.SimulatedPatchSource" and isinstance(mix := migrated.get("mix"), list):
        migrated["mix"] = [_rename_keys(entry, MIX_KEYS) if isinstance(entry, dict) else entry for entry in mix]
    return migrated | {"_target_": target}


def _rename_keys(values: dict[str, Any], renames: Mapping[str, str | None]) -> dict[str, Any]:
    unchanged = {name: value for name, value in values.items() if name not in renames}
    return unchanged | {new: values[old] for old, new in renames.items() if old in values and new is not None}
