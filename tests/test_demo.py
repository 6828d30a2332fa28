import re

from ccvjax import demo


def test_the_demo_reaches_98_percent_after_saving_and_reloading(capsys):
    demo.main()
    assert float(re.search(r"Test accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) >= 98


def test_no_held_out_image_is_trained_on():
    (x, _), (x_test, _) = demo.digits()
    assert len({image.tobytes() for image in [*x, *x_test]}) == 1797
