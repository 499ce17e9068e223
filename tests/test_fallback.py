"""Selection is pure, so made-up keys serve."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gm.fallback import select
from gm.key import PRECISIONS, Key, is_coarser
from gm.schema import Entry, Meta

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)
CPU, A100, H100 = ("cpu", "x86_64"), ("cuda", "sm_80"), ("cuda", "sm_90")


def key(platform=CPU, torch="2.0", precision="fp32", runtime="12.1", **libraries):
    on_gpu = platform[0] != "cpu"
    return Key(
        backend=platform[0],
        arch=platform[1],
        torch=torch,
        runtime=runtime * on_gpu,
        libraries=libraries,
        precision=precision,
    )


def entry(key, name=None, revision="1-a", divergent=False):
    meta = Meta(format=1, case="c", key=key, revision=revision, divergent=divergent, origin="run", md5="0" * 32)
    return Entry(name or key.slug, 1, meta)


def keys(platforms=(CPU, ("cpu", "arm64"), A100, H100, ("rocm", "gfx942"))):
    versions = st.sampled_from(["1.13.1", "2.0", "2.9.1", "2.10.0", "2.14.0.dev20260101", "weird"])
    libraries = st.dictionaries(st.sampled_from(["timm", "torchvision"]), st.sampled_from(["0.9", "0.10"]))
    parts = st.tuples(
        st.sampled_from(platforms), versions, st.sampled_from(PRECISIONS), st.sampled_from(["11.6", "12.1"])
    )
    return st.builds(lambda own, others: key(*own, **others), parts, libraries)


def goldens(of=None):
    one = st.builds(
        entry, keys() if of is None else of, st.none(), st.sampled_from(["1-a", "1-a", "0-b"]), st.booleans()
    )
    return st.lists(one, max_size=10, unique_by=lambda found: found.name)


baselines = st.builds(lambda at: entry(at.at("fp32"), "baseline"), keys([CPU, H100]))


@pytest.mark.slow
@quick
@given(baselines, goldens(), keys(), st.randoms(use_true_random=False))
def test_file_order_is_ignored(baseline, others, running, random):
    entries = [baseline, *others]
    assert select(random.sample(entries, len(entries)), running) == select(entries, running)


@pytest.mark.slow
@quick
@given(baselines, goldens(keys([CPU, A100])), goldens(keys([H100])), keys([CPU, A100, ("rocm", "gfx942")]))
def test_a_golden_for_one_gpu_never_changes_another_platforms_choice(baseline, others, added, running):
    assert select([baseline, *others, *added], running) == select([baseline, *others], running)


@quick
@given(baselines, goldens(), keys())
def test_the_choice_is_never_stale_coarser_or_from_the_future(baseline, others, running):
    chosen = select([baseline, *others], running).entry
    assert chosen.meta.revision == baseline.meta.revision
    assert not is_coarser(chosen.key.precision, running.precision)
    assert chosen.is_baseline or not chosen.key.newer_in(running)


def test_the_four_rules_in_order():
    baseline, newer_cpu = entry(key(torch="2.0"), "baseline"), entry(key(torch="2.9"))
    old_gpu, gpu = entry(key(H100, "2.9", "tf32")), entry(key(H100, "2.10", "tf32"))
    entries = [baseline, newer_cpu, old_gpu, gpu]

    def chosen(*parts):
        found = select(entries, key(*parts))
        return found.entry, found.match

    assert chosen(H100, "2.9", "tf32") == (old_gpu, "exact")
    assert chosen(H100, "2.11", "tf32") == (gpu, "fallback")
    assert chosen(H100, "2.11", "fp32") == (newer_cpu, "fallback")
    assert chosen(H100, "2.11", "tf32", "11.6") == (newer_cpu, "fallback")
    assert chosen(A100, "1.13", "fp16") == (baseline, "fallback")


def test_a_divergent_cpu_golden_hides_older_ones_from_its_versions_on():
    gpu, divergent = entry(key(H100, "2.11")), entry(key(torch="2.14"), divergent=True)
    entries = [entry(key(torch="2.11"), "baseline"), gpu, divergent]
    assert select(entries, key(H100, "2.14")).entry == divergent
    assert select(entries, key(H100, "2.12")).entry == gpu


def test_a_coarser_baseline_or_none_selects_nothing():
    assert select([entry(key(H100, precision="fp16"), "baseline")], key()) is None
    assert select([entry(key())], key()) is None
