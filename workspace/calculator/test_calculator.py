import unittest

from calculator import evaluate


class TestCalculator(unittest.TestCase):
    def test_addition(self):
        self.assertEqual(evaluate("3 + 5"), 8)

    def test_left_to_right(self):
        self.assertEqual(evaluate("8 / 2 * 4"), 16)

    def test_multiplication_comes_before_addition(self):
        self.assertEqual(evaluate("3 + 7 * 2"), 17)

    def test_nonsense_is_refused(self):
        with self.assertRaises(ValueError):
            evaluate("3 +")


if __name__ == "__main__":
    unittest.main()
