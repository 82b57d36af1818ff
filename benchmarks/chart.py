"""The quota section as a picture: a panel for each kind of work, a bar for each limiter."""

import itertools

import matplotlib
from matplotlib.figure import Figure

OURS, THEIRS = "#1f6fb2", "#a9b0b8"


def label(result):
    faults = [f"{result.refused:,} refused"] * bool(result.refused)
    faults += [f"{result.lost:,} lost"] * bool(result.lost)
    return f"{result.done:,} ({', '.join(faults)})" if faults else f"{result.done:,}"


def draw(results, path):
    groups = [list(group) for _, group in itertools.groupby(results, lambda result: result.work)]
    figure = Figure(figsize=(8, 0.25 * len(results) + 0.5 * len(groups)), layout="constrained")
    panels = figure.subplots(len(groups), height_ratios=[len(group) for group in groups])
    for panel, group in zip(panels, groups, strict=True):
        clients, done = [result.client for result in group], [result.done for result in group]
        colours = [OURS if client.startswith("aiosluice") else THEIRS for client in clients]
        bars = panel.barh(clients, done, color=colours)
        panel.bar_label(bars, [label(result) for result in group], padding=4)
        panel.set_title(f"{group[0].work}: calls done", loc="left", fontsize=11, weight="bold")
        panel.set(xlim=(0, 1.55 * max(*done, 1)), xticks=[])
        panel.invert_yaxis()
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    with matplotlib.rc_context({"svg.hashsalt": "aiosluice"}):  # the same results, the same file
        figure.savefig(path, metadata={"Date": None})
