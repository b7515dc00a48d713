"""Models that a release pickled after `use_in`."""


def test_pickled_models_load_and_give_the_same_results(check_released):
    check_released("models.pt", "pickles.py", "models")
