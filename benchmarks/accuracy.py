"""python -m benchmarks.accuracy NAME ...: the recognition figures in the docs."""

import sys
import time

import numpy as np
import xarray as xr

import workbench as wb
from benchmarks.rows import DATA


def casia_a() -> wb.data.Walks:
    return wb.data.load(DATA / "casia-a.zip")


def show(name: str, scores: xr.Dataset) -> None:
    low, high = scores["interval"].values
    print(
        f"{name}: cross-view {scores['mean_rank1']:.1f} ({low:.1f} to {high:.1f}), same view {scores['same_view']:.1f}",
        flush=True,
    )


def trained(model: str, seeds: tuple[int, ...]) -> None:
    train, test = casia_a().split()
    for seed in seeds:
        began = time.perf_counter()
        run = wb.train(train, model, seed=seed, out=f"runs/casia-a/{model}-{seed}")
        show(f"{model}, seed {seed}, {time.perf_counter() - began:.0f} s", wb.evaluate(wb.embed(run.model, test)))


def nano() -> None:
    trained("vpnet-nano", (0, 1, 2))


def fine_tuned() -> None:
    trained("starter", (0,))


def starter() -> None:
    walks = casia_a()
    probes, gallery = walks.split()[1].sel(take=["3", "4"]), walks.sel(take=["1", "2"])
    for model in ("gei", "starter"):
        show(
            f"{model}, last ten against all 20", wb.evaluate(wb.embed(model, probes), gallery=wb.embed(model, gallery))
        )
        show(f"{model}, last ten only", wb.evaluate(wb.embed(model, walks.split()[1])))
    answers = wb.Gallery((sides := wb.openset.leave_out(wb.embed("starter", walks)))[0], wb.openset.starter()).identify(
        sides[1]
    )
    print(
        "Its own rejector on CASIA-A, accepted:",
        answers["accepted"].to_series().groupby(answers["outcome"].values).agg(["sum", "size"]),
    )


def synthetic() -> None:
    trace = wb.trace("starter", wb.data.synthetic_walks(50, scene="short-studio", seed=200))
    print(wb.table(wb.evaluate(trace.embed())).to_string())
    print(f"Prompts unused at k = 6: {float((~trace.prompts(k=6)['used'].any('sequence')).mean()):.1%}")
    print(trace.sel(condition="nm", take="01").prompt_information().mean("part").to_series().round(2))


def window_and_k() -> None:
    grid = wb.trace("starter", wb.data.synthetic_walks(200, scene="wild", seed=201)).sweep(
        window=[1, 4, 16, 64, None], k=[0, 2, 6, 12]
    )
    print(grid["headline"].to_pandas().round(1), grid["difference_interval"].sel(k=6).to_pandas().round(1), sep="\n")


def precision() -> None:
    exact, reduced = (wb.trace("starter", casia_a(), precision=each) for each in ("float32", "bfloat16"))
    one, other = exact.embed(), reduced.embed()
    errors = np.sqrt(np.square(one - other).sum(("part", "channel")) / np.square(one).sum(("part", "channel")))
    differ = (exact.prompts()["used"] != reduced.prompts()["used"]).any("prompt").mean()
    scores = [f"{wb.evaluate(each[120:])['mean_rank1']:.1f}" for each in (one, other)]
    print(f"Median {errors.median():.2%}, worst {errors.max():.2%}; prompts differ in {differ:.1%}; rank-1 {scores}")


def ablation() -> None:
    recipe = {"steps": 150, "batch": (8, 2), "frames": (12, 12), "validation": 0}
    table = wb.ablate(*casia_a().split(), out="runs/ablation/casia-a", temporal_pooling="max", residual=True, **recipe)
    print(wb.table(table).round(1).to_string(), flush=True)


def signatures() -> tuple[xr.DataArray, xr.DataArray]:
    features = wb.load(DATA / "casia-b-signatures.npz")
    return features[features["subject"] <= "074"], features[features["subject"] > "074"]


def omniglot() -> tuple[xr.DataArray, xr.DataArray]:
    from sklearn.decomposition import PCA

    file = np.load(DATA / "omniglot.npz")
    pixels, even = file["images"].reshape(-1, 784) / 255, np.unique(file["labels"], return_inverse=True)[1] % 2 == 0
    values, roles = (
        PCA(64, random_state=0).fit(pixels[even]).transform(pixels),
        np.where(file["drawer"] <= 4, "gallery", "probe"),
    )
    features = wb.embeddings(values, subject=file["labels"], take=file["drawer"], role=roles)
    return features[even], features[~even]


def strangers() -> None:
    tasks = {
        "signatures": signatures(),
        "energy images": [wb.embed("gei", side) for side in casia_a().split()],
        "omniglot": omniglot(),
    }
    for name, (fit_on, test_on) in tasks.items():
        table = wb.table(wb.openset.benchmark(fit_on, test_on, draws=20))
        print(
            name,
            table[[column for column in table if not column.endswith("sd")]].round(1).to_string(),
            sep="\n",
            flush=True,
        )


def paper_pattern() -> None:
    """The published method on strong embeddings: Gaussian people, each far from all others."""
    rng = np.random.default_rng(0)
    values = np.repeat(rng.normal(size=(1200, 128)), 8, 0) + 0.5 * rng.normal(size=(9600, 128))
    people = wb.embeddings(values, subject=np.arange(9600) // 8, take=np.arange(9600) % 8)
    table = wb.openset.benchmark(people[:4800], people[4800:], methods=["none", "residual"], rates=[0, 0.55])
    print(wb.table(table).round(1).to_string())


def operating_points() -> None:
    for name, (fit_on, test_on) in {"signatures": signatures(), "omniglot": omniglot()}.items():
        began, rejector = time.perf_counter(), wb.openset.fit(fit_on, false_accept_rate=0.05)
        took = time.perf_counter() - began
        table = wb.openset.benchmark(fit_on, test_on, methods={"default": rejector}, rates=[0.35], draws=20)
        print(
            f"{name}: fitted in {took:.1f} s; 5% asked, "
            f"{table['false_accepts'].mean():.1f} got; {table['true_accepts'].mean():.1f} accepted"
        )
    # With 30 of the 49 enrolled, the other 19 are weighted up or down to each rate.
    table = wb.openset.benchmark(*signatures(), methods=["threshold", "evidential"], rates=[19 / 49], draws=20).mean(
        ("rate", "draw")
    )
    rate = xr.DataArray([0, 0.15, 0.25, 0.35, 0.45, 0.55], dims="rate")
    print(
        "30 enrolled:",
        ((1 - rate) * table["true_accepts"] + rate * (100 - table["false_accepts"])).T.to_pandas().round(1),
        sep="\n",
    )


if __name__ == "__main__":
    figures = [
        nano,
        fine_tuned,
        starter,
        synthetic,
        window_and_k,
        precision,
        ablation,
        strangers,
        paper_pattern,
        operating_points,
    ]
    for figure in figures:
        if figure.__name__ in sys.argv[1:] or not sys.argv[1:]:
            figure()
