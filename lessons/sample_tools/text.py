from tools import inside, load


def count_words(path: str) -> str:
    """Count the lines, words and characters in a text file."""
    text = load(inside(path))[0]
    line_count, word_count = len(text.splitlines()), len(text.split())
    return f"{line_count} lines, {word_count} words, {len(text)} characters"


def check_syntax(path: str) -> str:
    """Check a Python file for syntax errors, without running it."""
    try:
        compile(load(inside(path))[0], path, "exec")
    except SyntaxError as error:
        return f"{path}, line {error.lineno}: {error.msg}"
    return f"{path} has no syntax error"
