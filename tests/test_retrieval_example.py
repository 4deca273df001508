from tests.test_examples import run


def test_a_slow_lookup_falls_back_and_the_deadline_covers_the_rest():
    answers = run("retrieval_pipeline.py").splitlines()[3::2]
    assert answers[0].startswith("  best of ") and "bread" in answers[0]
    assert answers[1] == "  best of 2: A bakery on the corner now sells rye bread."
    assert answers[2].startswith("  DeadlineError: ")
