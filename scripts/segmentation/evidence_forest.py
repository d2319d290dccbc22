"""Selection of the sections and links with the highest total evidence: a prize-collecting Steiner forest."""

import heapq

import numpy as np
from scipy.sparse.csgraph import breadth_first_order
from scipy.special import logit

from ..utils.groups import argmin_by_group, max_by_group
from ..utils.sparse_voxels import build_graph
from .links import Links
from .sections import Sections

MAX_PROBABILITY = 0.998  # keeps logits finite


def compute_normalized_logits(sections: Sections, probabilities: np.ndarray, threshold: float) -> np.ndarray:
    """Return each section's peak logit, scaled to 0 at `threshold` and to 1 at the main component's median.

    The scale makes the evidence independent of the network's calibration. `probabilities` has one entry for each voxel.
    """
    logits = logit(max_by_group(sections.voxel_sections, probabilities).clip(max=MAX_PROBABILITY)) - logit(threshold)
    return logits / np.median(logits[sections.components == sections.main_component])


def select_forest(
    sections: Sections, evidence_mm: np.ndarray, links: Links, root_components: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give each reachable component one link, then remove every subtree whose links cost more than its evidence.

    The removal is exact for the chosen links. A section or component that is not worth keeping alone is therefore kept
    if what lies beyond it outweighs it.

    Args:
        sections: the cross-sections of the whole mask.
        evidence_mm: for each section, the evidence that keeping it earns; negative if it is more likely false.
        links: the candidates, with costs in the unit of `evidence_mm`.
        root_components: the components that need no link.

    Returns:
        For each section, whether it is kept; and the indices of the links that are used, parents first.
    """
    chosen = _choose_links(sections, evidence_mm, links, root_components)
    children = np.flatnonzero(sections.parents >= 0)
    roots = sections.voxel_sections[sections.root_voxels[root_components]]
    origin = len(evidence_mm)  # an additional node, which is the parent of all roots
    graph = build_graph(
        origin + 1,
        np.concatenate([sections.parents[children], links.parents[chosen], np.full(len(roots), origin)]),
        np.concatenate([children, links.children[chosen], roots]),
    )
    order, parents = breadth_first_order(graph, origin, directed=False)
    subtree_evidence_mm = np.append(evidence_mm, 0)
    subtree_evidence_mm[links.children[chosen]] -= links.costs_mm[chosen]
    subtree_evidence_mm[roots] = np.inf
    order, parents, totals_mm = order[1:].tolist(), parents.tolist(), subtree_evidence_mm.tolist()  # faster in loops
    for section in reversed(order):
        totals_mm[parents[section]] += max(totals_mm[section], 0)
    is_kept = np.arange(origin + 1) == origin
    for section in order:
        is_kept[section] = totals_mm[section] >= 0 and is_kept[parents[section]]
    return is_kept[:origin], chosen[is_kept[links.children[chosen]]]


def _choose_links(sections: Sections, evidence_mm: np.ndarray, links: Links, root_components: np.ndarray) -> np.ndarray:
    """Return the indices of one link into each component that is reachable from `root_components`, parents first.

    Components are reached in the order of the cost that the evidence on the way to them has not offset. That is Prim's
    algorithm beyond a strong component, and Dijkstra's along a chain of weak ones.
    """
    component_evidence_mm = np.bincount(sections.components, evidence_mm.clip(0)).tolist()
    count = len(component_evidence_mm)
    sources, targets = sections.components[links.parents].astype(int), sections.components[links.children]
    pairs, pair_indices = np.unique(sources * count + targets, return_inverse=True)
    rows = argmin_by_group(pair_indices, links.costs_mm) if len(pairs) else pairs  # each pair's cheapest link
    offsets = np.searchsorted(sources[rows], np.arange(count + 1)).tolist()
    edges = list(zip(links.costs_mm[rows].tolist(), targets[rows].tolist(), rows.tolist(), strict=True))
    lowest_costs_mm, is_reached = [np.inf] * count, [False] * count
    queue, chosen = [(-np.inf, component, -1) for component in sorted(root_components.tolist())], []
    while queue:
        cost_mm, component, link = heapq.heappop(queue)
        if is_reached[component]:
            continue
        is_reached[component] = True
        chosen.append(link)
        remaining_mm = max(cost_mm - component_evidence_mm[component], 0)
        for link_cost_mm, target, link in edges[offsets[component] : offsets[component + 1]]:
            if (cost_mm := remaining_mm + link_cost_mm) <= lowest_costs_mm[target]:
                lowest_costs_mm[target] = cost_mm
                heapq.heappush(queue, (cost_mm, target, link))
    return np.array(chosen[len(root_components) :], int)
