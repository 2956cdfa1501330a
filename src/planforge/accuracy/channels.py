"""Which axis holds an output's channels, and judging them in groups and one by one."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from planforge.accuracy.energy import Energy
from planforge.accuracy.gates import Check, check_energy, check_noise
from planforge.accuracy.settings import ChannelGroup, Gates
from planforge.accuracy.verdict import Metrics

_SLACK_DB = 6.0  # one channel may have twice the error that the gates allow the whole
_MIN_ELEMENTS = 32  # the fewest elements by which a channel is judged
_GAP = 8  # channels whose peaks differ by this factor are taken to be in different units
_QUIET = 0.25  # a weak channel is judged as if it had this share of its group's mean power


def candidate_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axes that may hold channels. Rank 3 has two, since heads come as [1, 84, N] and as [1, N, 85]."""
    if len(shape) <= 2:
        return (len(shape) - 1,)
    if len(shape) == 3:
        return (1, 2)
    *_, height, width, last = shape
    channels_last = (height == width != last and shape[1] > 1) or last <= 4 < min(height, width)
    return (len(shape) - 1 if channels_last else 1,)


def judge_channels(
    output: str, metrics: Metrics, energy: Energy, gates: Gates, named: Mapping[str, ChannelGroup]
) -> tuple[Metrics, list[Check]]:
    """Judges the user's groups by their own gates, and the other channels in groups of like magnitude."""
    groups = {name: np.arange(group.channels[0], group.channels[1] + 1) for name, group in named.items()}
    claimed = [channel for members in groups.values() for channel in members]
    bands = [peers for band in _bands(energy) if len(peers := np.setdiff1d(band, claimed))]
    groups |= {_label(peers): peers for peers in bands if len(peers) < len(energy)}
    checks = []
    for name, members in groups.items():
        limits = named[name].over(gates) if name in named else gates
        checks += check_energy(f"{output}, {name}", limits, energy.pooled(members))
    worst = []
    for peers in bands:
        if (floor := _floors(energy, peers)) is not None:
            cosine, snr_db = energy.cosine(floor), energy.snr_db(floor)
            for channel in {int(peers[figure[peers].argmin()]) for figure in (cosine, snr_db)}:
                figures = float(cosine[channel]), float(snr_db[channel])
                checks += check_noise(f"{output}, channel {channel}", gates, *figures, _SLACK_DB)
                worst.append((figures[1], channel))
    if worst:
        metrics = replace(metrics, worst_channel_snr_db=min(worst)[0], worst_channel=min(worst)[1])
    return replace(metrics, groups={name: energy.pooled(m).figures() for name, m in groups.items()}), checks


def _bands(energy: Energy) -> list[np.ndarray]:
    """The channels, split where their units differ, as boxes in pixels do from scores up to 1."""
    order = np.argsort(-energy.peak, kind="stable")
    peaks = energy.peak[order]
    gaps = np.flatnonzero((peaks[:-1] > _GAP * peaks[1:]) & (peaks[:-1] > 1)) + 1
    # Small values next to pixel coordinates are scores, which matter. Next to logits they are dead channels.
    faint = min(0.1, 2 / max(peaks[0], 1))
    first, *rest = np.split(order, gaps)
    alive = [
        band for band in rest if energy.peak[band[0]] >= faint and energy.count[band].sum() >= _MIN_ELEMENTS
    ]
    return [np.sort(band) for band in (first, *alive)]


def _floors(energy: Energy, peers: np.ndarray) -> np.ndarray | None:
    """The least signal to credit each channel with, or None if `peers` cannot be judged one by one."""
    if len(peers) < 2 or energy.count[0] < _MIN_ELEMENTS:
        return None
    # A sparse channel, such as objectness, has little power but high peaks. If it is zeroed it must fail.
    wiped = (energy.peak > energy.peak[peers].max() / _GAP) & (energy.candidate < 0.01 * energy.signal)
    return np.where(wiped, 0, _QUIET * energy.signal[peers].mean())


def _label(channels: np.ndarray) -> str:
    """As in "channels 0-3, 7"."""
    runs = np.split(channels, np.flatnonzero(np.diff(channels) > 1) + 1)
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    shown = ", ".join(spans[:4]) + (", ..." if len(spans) > 4 else "")
    return f"channel{'s' if len(channels) > 1 else ''} {shown}"
