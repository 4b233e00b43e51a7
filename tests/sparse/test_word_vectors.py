"""The word vector example, on a small table."""

import pytest

from examples import word_vectors

TEXT = "Röd grön blå. " * 200 + "\n\n" + "Hund katt häst. " * 200


def test_words_that_occur_together_become_neighbours(tmp_path, capsys):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding="utf-8")
    word_vectors.main([str(path), "--buckets", "5000", "--steps", "30", "--words", "KATT"])
    output = capsys.readouterr().out
    assert "params['grams'] is sparse" in output
    assert set(output.split("katt: ")[1].split(", ")[:2]) == {"hund", "häst"}


def test_the_way_a_file_was_saved_makes_no_difference(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT.upper().replace("Ö", "O\u0308"), encoding="utf-8-sig", newline="\r\n")
    assert word_vectors.split_words(word_vectors.read_text(path)) == word_vectors.split_words(TEXT)


@pytest.mark.parametrize(
    ("content", "message"), [(TEXT.encode("utf-16"), "not UTF-8"), (b"", "longer text")]
)
def test_an_unusable_file_gets_a_message(tmp_path, content, message):
    path = tmp_path / "text.txt"
    path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        word_vectors.main([str(path)])
