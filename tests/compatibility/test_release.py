"""What each release stored."""


def test_exported_programs_load_and_give_the_same_results(check_released):
    check_released("*.pt2", "programs.py")


def test_pickled_modules_load_and_give_the_same_results(check_released):
    check_released("modules.pt", "pickles.py", "modules")
