import pyarrow.parquet
import pytest

from neurons.config.dataset import Dataset
from neurons.corpus.examples import Examples
from neurons.corpus.questions import Question, holds_questions, load_questions, read_questions
from protocol.errors import InputError
from tests.learners import write_records
from tests.neurons.corpus.samples import logged

SKY = Question("q", "Sky?", ("red", "blue"), 1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.jsonl", '{"question": "Sky?", "choices": ["red", "blue"], "answer": "B"}'),
        ("q.jsonl", '{"Question": " Sky? ", "Options": ["red", "blue"], "Answer": "(b)"}'),
        ("q.jsonl", '{"question": "Sky?", "choices": ["red", "blue"], "answer": 1}'),
        ("q.jsonl", '{"question": "Sky?", "options": {"A": "red", "B": "blue"}, "answer": "blue"}'),
        (
            "q.json",
            '[{"question":"Sky?","choices":{"text":["red","blue"],"label":["1","2"]},"answerKey":"2"}]',
        ),
        ("q.csv", "My quiz\n\nQuestion;A;B;C;Answer\r\nSky?;red;blue;;B\r\n"),
        ("q.csv", "question,A,B,answer\nSky?,red,blue,BLUE\n"),
        ("q.csv", "question,answer,A,B\nSky?,B,red,blue\n"),
        ("q.csv", "Sky?,red,blue,B\n"),
        ("q.csv", "My quiz;;;;\n;;;;\nSky?;red;blue;B;\n"),
        ("q.csv", ",question,choices,answer\n0,Sky?,\"['red', 'blue']\",1\n"),
        ("q.csv", "question,choices,answer\nSky?,\"['red'\n 'blue']\",1\n"),
        ("q.csv", 'question,choices,answer\nSky?,"[""red"", ""blue""]",1\n'),
    ],
)
def test_common_layouts_give_the_same_question(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert holds_questions(tmp_path / name, None)
    assert read_questions(tmp_path / name, None) == [SKY]


def test_a_table_of_text_whose_last_column_is_named_by_a_letter_holds_no_questions(tmp_path):
    (tmp_path / "a.csv").write_text("id,text,A,B\n1,Some words,3,4\n")
    assert not holds_questions(tmp_path / "a.csv", None)


def test_a_subject_is_the_same_however_its_accents_are_stored_and_is_else_the_files_name(tmp_path):
    good = {"question": "Sky?", "choices": ["red", "blue"], "answer": "B"}
    records = [
        good | {"subject": "\xe9t\xe9"},
        good | {"category": "e\u0301te\u0301"},
        good | {"subject": " "},
    ]
    questions = read_questions(write_records(tmp_path / "weather.jsonl", records), None)
    assert [question.subject for question in questions] == ["\xe9t\xe9", "\xe9t\xe9", "weather"]


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["0", "2"], [0, 2]),  # 0 is no choice's text, so these are indexes
        (["3", "2"], [2, 1]),  # 3 is no index, so these are texts
        ([3, 2], [2, 1]),
        ([1, 2], [1, 2]),
    ],
)
def test_a_files_numeric_answers_are_all_read_in_one_way(tmp_path, answers, expected):
    records = [{"question": "How many?", "choices": ["1", "2", "3"], "answer": each} for each in answers]
    assert [
        one.answer for one in read_questions(write_records(tmp_path / "q.jsonl", records), None)
    ] == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer": "C"}, "names none of the 2 choices"),
        ({"answer": 3}, "its index from 0"),
        ({"answer": 2}, "count from 0, or all from 1"),
        ({"answer": None}, "the answer must be text"),
        ({"answer": "us", "choices": ["US", "Us"]}, "names none"),
        ({"choices": ["red"]}, "needs 2 to 26 choices"),
        ({"choices": "red, blue"}, "must be a JSON list"),
        ({"choices": ["red", " "]}, "a choice must be text"),
        ({"question": "\ud800"}, "not valid Unicode"),
    ],
)
def test_a_bad_question_is_named_by_its_line(tmp_path, change, message):
    good = {"question": "Sky?", "choices": ["red", "blue"], "answer": "B"}
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read_questions(write_records(tmp_path / "q.jsonl", [good, good | change]), None)


def test_answers_that_count_from_one_are_all_read_so(tmp_path):
    rows = ["question,A,B,C,answer", "Sky?,blue,red,tan,1", "Sand?,blue,tan,red,2", "1 + 2?,1,5,3,3"]
    (path := tmp_path / "q.csv").write_text("\n".join(rows))
    assert [question.answer for question in read_questions(path, None)] == [0, 1, 2]


def test_a_number_that_is_one_choices_text_and_anothers_index_is_refused(tmp_path):
    record = {"question": "How many?", "choices": ["1", "2"], "answer": "1"}
    with pytest.raises(InputError, match="one choice's text and another's index"):
        read_questions(write_records(tmp_path / "q.jsonl", [record]), None)


@pytest.mark.parametrize("name", ["passage", "article", "context"])
def test_a_question_is_asked_with_its_passage(tmp_path, name):
    record = {name: "It is noon.", "question": "Sky?", "options": ["red", "blue"], "answer": "B"}
    (question,) = read_questions(write_records(tmp_path / "q.jsonl", [record]), None)
    assert question.text == "It is noon.\nSky?"


def test_the_nulls_with_which_parquet_fills_a_short_question_are_no_choices(tmp_path):
    options = [{"A": "red", "B": "blue"}, {"A": "red", "B": "blue", "C": "tan"}]
    table = pyarrow.table({"question": ["Sky?", "Sand?"], "options": options, "answer": ["B", "C"]})
    pyarrow.parquet.write_table(table, tmp_path / "q.parquet")
    assert read_questions(tmp_path / "q.parquet", None) == [
        SKY,
        Question("q", "Sand?", ("red", "blue", "tan"), 2),
    ]


def test_questions_obey_the_flag_for_quotation_marks(tmp_path):
    (path := tmp_path / "q.tsv").write_text('question\tA\tB\tanswer\n"Sky?"\tred\tblue\tB\n')
    assert load_questions(path, Dataset(quotes=True)) == [SKY]
    assert load_questions(path, Dataset(quotes=False))[0].text == '"Sky?"'


def test_a_stray_file_beside_questions_and_text_is_skipped(tmp_path):
    (tmp_path / "quiz.jsonl").write_text('{"question": "Which one?", "choices": ["x", "y"], "answer": 1}\n')
    (tmp_path / "notes.txt").write_text("Some words to learn from.")
    (tmp_path / "dataset_info.json").write_text('{"version": 3, "rows": 1}')
    texts = [document.text for document in Examples(Dataset(path=[tmp_path]))]
    assert texts == ["Some words to learn from.", "Which one?\nAnswer: y"]


def test_answers_that_could_count_from_zero_or_from_one_are_never_settled_silently(tmp_path):
    (path := tmp_path / "q.csv").write_text(
        "question,A,B,C,answer\nSky?,blue,red,tan,1\nSand?,red,tan,blue,2"
    )
    with pytest.raises(InputError, match=r"could count from 0 or from 1\. Give each answer's letter"):
        read_questions(path, None)
    record = {"question": "Sky?", "choices": ["red", "blue"], "answer": 1}
    with logged() as said:
        assert read_questions(write_records(tmp_path / "q.jsonl", [record]), None) == [SKY]
    assert "read as indexes of the list, from 0" in said[0]


def test_the_number_of_a_question_is_not_taken_for_the_question(tmp_path):
    (path := tmp_path / "q.csv").write_text("1,Sky?,red,blue,B\n2,Sand?,tan,blue,A\n")
    with pytest.raises(InputError, match=r"line 1: '1' is no question\. Add a header"):
        read_questions(path, None)


def test_a_file_of_questions_that_cannot_be_read_does_not_drop_out_of_its_folder(tmp_path):
    record = '{"question": "Café?", "choices": ["red", "blue"], "answer": "B"}'
    (folder := tmp_path / "quiz").mkdir()
    (folder / "a.jsonl").write_text(record, encoding="utf-8")
    (folder / "b.json").write_text(f"[{record}]", encoding="cp1252")
    with pytest.raises(InputError, match=r"b\.json, line 1: this is not UTF-8"):
        load_questions(folder, Dataset())
    assert [each.text for each in load_questions(folder, Dataset(encoding="cp1252"))] == ["Café?"] * 2
