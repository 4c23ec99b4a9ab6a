"""The Markdown report shows users' text literally, and has a bounded size."""

from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from shardmill.flows.markdown import format_code_span, render_report
from shardmill.tasks.report import Report

MARKUP = st.lists(
    st.sampled_from(["`", "``", "|", "\\", "\n", "\r", " ", "*a*", "<img src=x>", "[a](b)", "![a](b)", "# "])
).map("".join)


def list_token_types(text):
    """Return the Markdown token types of a report in which every user-controlled string is `text`."""
    report = Report(
        dataset=text,
        published=True,
        rejected_shards={text: text},
        rejects_by_reason={text: 1},
        new_columns={text: text},
        changed_columns={text: text},
        json_columns=[text],
        missing_fields={text: 1},
        ignored=[text],
        duplicates=[[text, text]],
    )
    tokens = MarkdownIt("commonmark").enable("table").parse(render_report(report))
    return [child.type for token in tokens for child in token.children or [token]]


@given(MARKUP)
@example("")
def test_user_text_does_not_change_document_structure(text):
    assert list_token_types(text) == list_token_types("plain")


def test_code_span_preserves_text():
    text = "`a` | <b>*c*</b>\\"
    assert MarkdownIt().parseInline(format_code_span(text))[0].children[0].content == text


def test_large_report_is_truncated():
    report = Report("data", rejected_shards={f"part-{index}": "x" * 10_000 for index in range(200)})
    assert "and 150 more" in render_report(report)
    assert len(render_report(report)) < 40_000
