"""A reference implementation of the context features, for one pair on one chromosome."""

from collections import namedtuple
from itertools import pairwise
from math import exp, log, log2, nan, sqrt, tanh

import numpy as np

KB = 1000
Peak = namedtuple("Peak", "start end summit signal")
Site = namedtuple("Site", "position strand score")
Barrier = namedtuple("Barrier", "position strength rightward leftward motif")


def compute_rank(value, values):
    smaller_count = sum(v < value for v in values)
    tie_count = sum(v == value for v in values)
    return (smaller_count + (tie_count + 1) / 2) / len(values)


def rank_peaks(peaks):
    signals = [peak.signal for peak in peaks]
    return [(peak.summit, compute_rank(peak.signal, signals)) for peak in peaks]


def count_megabases(positions):
    return 1 + sum(min(b - a, 10**6) for a, b in pairwise(sorted(positions))) / 10**6


def find_nearest(points, position):
    return min(points, key=lambda point: (abs(point[0] - position), -point[0]))


def compute_motif_strength(site, sites):
    better = sum(other.score > site.score for other in sites)
    return exp(-better / count_megabases([other.position for other in sites]) / 10)


def find_peak_barriers(ctcf, cohesin):
    """Return each barrier's position, strength and cohesin shift."""
    if not ctcf or not cohesin:
        return [(position, peak_rank**2, 0) for position, peak_rank in rank_peaks(ctcf or cohesin)]
    result = []
    for position, peak_rank in rank_peaks(ctcf):
        cohesin_summit, cohesin_rank = find_nearest(rank_peaks(cohesin), position)
        if abs(cohesin_summit - position) < 250:
            result.append(
                (
                    position,
                    (0.3 * peak_rank + 0.7 * cohesin_rank) ** 2,
                    tanh((cohesin_summit - position) / 15),
                )
            )
        else:
            result.append((position, (0.3 * peak_rank) ** 2, 0))
    for position, peak_rank in rank_peaks(cohesin):
        if all(abs(peak.summit - position) >= 250 for peak in ctcf):
            result.append((position, (0.7 * peak_rank) ** 2, 0))
    return result


def find_motif_barrier(site, sites, accessible):
    motif = compute_motif_strength(site, sites)
    if not accessible:
        return site.position, 0.6 * motif, 0
    summit, peak_rank = find_nearest(rank_peaks(accessible), site.position)
    [peak] = [peak for peak in accessible if peak.summit == summit]
    openness = 1 / (1 + (compute_gap(site.position, peak) / 40) ** 2)
    neighbor_ranks = max(
        sum(
            peak_rank
            for position, peak_rank in rank_peaks(accessible)
            if abs(position - site.position) <= 1500
        )
        - peak_rank,
        0,
    )
    open_strength = (0.15 + 0.7 * peak_rank) * (0.7 + 0.5 * motif) / (1 + 0.3 * neighbor_ranks)
    return site.position, openness * open_strength + (1 - openness) * 0.08 * motif, 0


def find_barriers(tracks, sites):
    unoriented = find_peak_barriers(tracks.get("CTCF", []), tracks.get("RAD21", []))
    unoriented = unoriented or [
        find_motif_barrier(site, sites, tracks.get("DNase")) for site in sites
    ]
    motifs = [
        next((s for s in sites if abs(s.position - position) < 100), None)
        for position, _, _ in unoriented
    ]
    oriented = [(site.strand, shift) for site, (_, _, shift) in zip(motifs, unoriented) if site]
    slope = sum(strand * shift for strand, shift in oriented) / (
        sum(shift**2 for _, shift in oriented) + 20
    )
    result = []
    for (position, strength, shift), site in zip(unoriented, motifs):
        if site:
            motif = compute_motif_strength(site, sites)
            result.append(Barrier(position, strength, site.strand > 0, site.strand < 0, motif))
        else:
            predicted_strand = min(max(slope * shift, -1), 1)
            result.append(
                Barrier(
                    position,
                    strength,
                    0.35 * (1 + predicted_strand),
                    0.35 * (1 - predicted_strand),
                    0,
                )
            )
    return sorted(result)


def compute_gap(position, element):
    return max(element[0] - position, position - element[1], 0)


def sum_nearby(points, element, radius_kb):
    return sum(
        weight * min(max(2 - 2 * compute_gap(position, element) / (radius_kb * KB), 0), 1)
        for position, weight in points
    )


def list_weights_at_offsets(points, origin, direction, from_kb, to_kb):
    low, high = sorted((from_kb * KB, to_kb * KB))
    return [weight for position, weight in points if low <= (position - origin) * direction <= high]


def list_weights_between(points, left, right, margin):
    return [
        weight
        for position, weight in points
        if min(left, right) + margin * KB < position < max(left, right) - margin * KB
    ]


def find_strongest(points, element, direction, scale):
    """Return the attenuated weight, the point and its offset."""
    nearby = [
        (position, weight)
        for position, weight in points
        if compute_gap(position, element) < 5 * scale * KB and weight > 0
    ]
    attenuated = [
        weight / (1 + (compute_gap(position, element) / (scale * KB)) ** 2)
        for position, weight in nearby
    ]
    if not nearby:
        return 0, (sum(element) // 2, 0), nan
    position, weight = nearby[np.argmax(attenuated)]
    return (
        max(attenuated),
        (position, weight),
        direction * (position - min(max(position, element[0]), element[1])),
    )


def weight_summits(peaks, power):
    total_weight = 7 * count_megabases([peak.summit for peak in peaks])
    total = sum(peak_rank**power for _, peak_rank in rank_peaks(peaks))
    return [
        (position, peak_rank**power * total_weight / total)
        for position, peak_rank in rank_peaks(peaks)
    ]


def integrate_coverage(peaks, power, from_position, to_position):
    low, high = sorted((from_position, to_position))
    total_weight = 7 * count_megabases([peak.summit for peak in peaks])
    weights = [(peak, peak_rank**power) for peak, (_, peak_rank) in zip(peaks, rank_peaks(peaks))]
    overlap = sum(weight * max(min(p.end, high) - max(p.start, low), 0) for p, weight in weights)
    return overlap * total_weight * KB / sum(weight * (p.end - p.start) for p, weight in weights)


def measure_track_anchor(peaks, element, direction):
    points = weight_summits(peaks, 2)
    start, end = element
    midpoint = sum(element) // 2
    measures = {
        f"within {radius_kb} kb": sum_nearby(points, element, radius_kb)
        for radius_kb in (1, 7, 20, 400)
    }
    for kb in (3, 10):
        measures[f"coverage within {kb} kb"] = integrate_coverage(
            peaks, 2, start - kb * KB, end + kb * KB
        )
    measures["cover of the element"] = integrate_coverage(peaks, 2, start, end) / (end - start)
    measures["breadth"] = integrate_coverage(peaks, 0, start - 8 * KB, end + 8 * KB)
    measures["count"] = sum_nearby(weight_summits(peaks, 0), element, 10)
    for name, side in (("ahead", direction), ("behind", -direction)):
        for low, high in ((0, 8), (8, 50)):
            edges = midpoint + side * low * KB, midpoint + side * high * KB
            measures[f"coverage to {high} kb {name}"] = integrate_coverage(peaks, 2, *edges)
    measures["behind"] = sum(list_weights_at_offsets(points, midpoint, direction, -5, -100))
    measures["ahead"] = sum(list_weights_at_offsets(points, midpoint, direction, 5, 50))
    measures["best"], _, measures["offset of best"] = find_strongest(points, element, direction, 5)
    return measures


def measure_track(peaks, anchors, distance):
    """Return the values by region, then by measure."""
    measures = {role: measure_track_anchor(peaks, *end) for role, end in anchors.items()}
    points = weight_summits(peaks, 2)
    midpoints = [sum(element) // 2 for element, _ in anchors.values()]
    total = sum(list_weights_between(points, *midpoints, 10))
    flanks = sum(
        sum(list_weights_at_offsets(points, sum(element) // 2, direction, -10, -200))
        for element, direction in anchors.values()
    )
    measures["window"] = {"total": total, "density": total / (distance + 1)}
    measures["pair"] = {"contrast": log((total + 1) / (flanks + 1) * 200 * KB / (distance + 1))}
    for name in ("within 7 kb", "coverage within 10 kb", "breadth", "best"):
        measures["pair"][f"{name}, minimum"] = min(measures[role][name] for role in anchors)
    return measures


def get_directed_weights(barriers, direction):
    return [
        (b.position, b.strength * (b.rightward if direction > 0 else b.leftward)) for b in barriers
    ]


def measure_barrier_anchor(barriers, element, direction):
    facing = get_directed_weights(barriers, direction)
    averted = get_directed_weights(barriers, -direction)
    measures = {}
    midpoint = sum(element) // 2
    for name, points, kbs in (("facing", facing, (3, 7, 13, 30)), ("averted", averted, (7, 30))):
        for kb in kbs:
            measures[f"{name} within {kb} kb"] = sum_nearby(points, element, kb)
        for kb in (50, 200):
            measures[f"{name} {kb} kb ahead"] = sum(
                list_weights_at_offsets(points, midpoint, direction, 10, kb)
            )
        measures[f"{name} 50 kb behind"] = sum(
            list_weights_at_offsets(points, midpoint, direction, -10, -50)
        )
    measures["best"], (site, site_weight), measures["offset of best"] = find_strongest(
        facing, element, direction, 6
    )
    measures["gap to best"] = abs(measures["offset of best"])
    measures["local share"] = measures["best"] / (
        0.1 + sum(list_weights_at_offsets(facing, midpoint, direction, -50, 50))
    )
    measures["weight of best"] = site_weight
    for kb in (100, 400):
        competitors = list_weights_at_offsets(facing, site, direction, -kb, kb)
        measures[f"lead in {kb} kb"] = site_weight / (0.1 + max(competitors, default=0))
        measures[f"share of {kb} kb"] = site_weight / (0.1 + sum(competitors))
    measures["best partner in 150 kb"] = max(
        list_weights_at_offsets(averted, site, direction, 40, 150), default=0
    )
    motifs = [(position, weight * b.motif) for (position, weight), b in zip(facing, barriers)]
    measures["best motif"] = find_strongest(motifs, element, direction, 6)[0]
    return measures


def compute_boundary(barriers, position):
    closing = sum(list_weights_at_offsets(get_directed_weights(barriers, -1), position, -1, 0, 40))
    return sqrt(
        closing
        * sum(list_weights_at_offsets(get_directed_weights(barriers, 1), position, 1, 0, 40))
    )


def measure_barriers(barriers, anchors, distance):
    measures = {role: measure_barrier_anchor(barriers, *end) for role, end in anchors.items()}
    sites = [
        find_strongest(get_directed_weights(barriers, direction), element, direction, 6)[1][0]
        for element, direction in anchors.values()
    ]
    window = {}
    pair = {}
    sides = []
    for role, (element, direction) in anchors.items():
        facing = get_directed_weights(barriers, direction)
        competitors = list_weights_between(facing, *sites, 8)
        behind = sum(list_weights_at_offsets(facing, sum(element) // 2, direction, -10, -150))
        anchor_strength = measures[role]["facing within 13 kb"]
        window[f"rivalling the {role}"] = sum(competitors)
        window[f"best rivalling the {role}"] = max(competitors, default=0)
        competition = {
            "share": anchor_strength / (anchor_strength + sum(competitors) + 0.1),
            "chance": anchor_strength / (anchor_strength + sum(competitors) + behind / 2 + 0.1),
            "margin": measures[role]["best"] - max(competitors, default=0),
        }
        pair |= {f"{name} of the {role}": value for name, value in competition.items()}
        sides.append(measures[role] | competition)
    enhancer_sum, promoter_sum = (window[f"rivalling the {role}"] for role in anchors)
    window["total"] = enhancer_sum + promoter_sum
    window["density"] = (enhancer_sum + promoter_sum) / (distance + 10 * KB)
    window["imbalance"] = abs(enhancer_sum - promoter_sum) / (enhancer_sum + promoter_sum + 0.3)
    boundaries = [(b.position, compute_boundary(barriers, b.position)) for b in barriers]
    midpoints = [sum(element) // 2 for element, _ in anchors.values()]
    window["best boundary"] = max(list_weights_between(boundaries, *midpoints, 20), default=0)
    joint = [f"facing within {kb} kb" for kb in (7, 13, 30)]
    for name in [*joint, "best", "best motif", "local share", "share", "chance", "margin"]:
        pair[f"{name}, minimum"] = min(sides[0][name], sides[1][name])
        pair[f"{name}, product"] = sides[0][name] * sides[1][name]
    pair["leaky loop"] = sqrt(pair["best, product"]) * exp(-0.15 * window["total"])
    pair["tight loop"] = sqrt(pair["best, product"]) * exp(-0.5 * window["total"])
    return measures | {"window": window, "pair": pair}


def compute_features(tracks, sites, enhancer, promoter):
    """Return the values by column name."""
    offset = sum(promoter) // 2 - sum(enhancer) // 2
    distance = abs(offset)
    direction = 1 if offset > 0 else -1
    anchors = {"enhancer": (enhancer, direction), "promoter": (promoter, -direction)}
    measures = {"distance (window)": distance}
    band_position = min(max(2 * log2((distance + 1) / (10 * KB)), 0), 15)
    for band in range(16):
        center = 10 * 2 ** (band / 2)
        measures[f"distance near {center:.0f} kb (window)"] = max(1 - abs(band_position - band), 0)
    for role, ((start, end), _) in anchors.items():
        measures[f"length ({role})"] = max(end - start, KB)

    sources = {name: measure_track(peaks, anchors, distance) for name, peaks in tracks.items()}
    if barriers := find_barriers(tracks, sites):
        sources["barriers"] = measure_barriers(barriers, anchors, distance)
        sources["barriers"]["pair"] |= {
            "from CTCF peaks": "CTCF" in tracks,
            "from cohesin peaks": "RAD21" in tracks,
            "from open chromatin": "DNase" in tracks and not {"CTCF", "RAD21"} & set(tracks),
            "from motifs": bool(sites),
        }
    for source, regions in sources.items():
        for region, values in regions.items():
            measures |= {f"{source} {name} ({region})": float(v) for name, v in values.items()}
    return measures
