"""Pretrained models record and verify with no glue code."""

import pytest

pytestmark = [pytest.mark.extras, pytest.mark.hub]
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GENERATOR = "distilbert/distilgpt2"


def require(name):
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def test_a_classifier(project):
    require(CLASSIFIER)
    case = f"""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    @gm.case
    def sentiment():
        tokenizer = AutoTokenizer.from_pretrained("{CLASSIFIER}")
        inputs = tokenizer(["A fine film.", "Dull."], padding=True, return_tensors="pt")
        return AutoModelForSequenceClassification.from_pretrained("{CLASSIFIER}"), inputs
    """
    project.cases(case)
    result = project.record().result
    assert "transformers" in result["key"]["libraries"] and not result["warnings"]
    project.gm_process("verify", ATEN_CPU_CAPABILITY="default").expect(0)
    project.cases(case.replace("Dull", "Slow"))
    assert "inputs changed, in input.input_ids" in project.gm("diagnose", "sentiment").expect(1).out


def test_greedy_generation(project):
    require(GENERATOR)
    case = f"""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    @gm.case(compare={{"sequences": gm.Choices(scores="scores")}})
    def story():
        prompt = AutoTokenizer.from_pretrained("{GENERATOR}")("The test failed because", return_tensors="pt")
        options = dict(max_new_tokens=6, do_sample=False, output_scores=True, return_dict_in_generate=True)
        return AutoModelForCausalLM.from_pretrained("{GENERATOR}").generate, {{**prompt, **options}}
    """
    project.cases(case)
    assert not project.record().result["warnings"]
    assert (project.root / "goldens/story/baseline.safetensors").stat().st_size < 100_000
    project.gm_process("verify", ATEN_CPU_CAPABILITY="default").expect(0)
    project.cases(case.replace("do_sample=False", "do_sample=False, repetition_penalty=5.0"))
    project.gm("diagnose", "story").expect(1)
