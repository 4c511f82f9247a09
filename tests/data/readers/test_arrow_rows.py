import datasets
import pyarrow
import pyarrow.feather
import pytest

from tests.data.support import TOOLS, assistant, calling, learned, result, user, with_template

ROW = {"messages": [user("Oban?"), calling({"city": "Oban"}), result("Rain."), assistant("Rain.")], "tools": TOOLS}


@pytest.mark.parametrize("feature", [datasets.List(datasets.Json()), datasets.Json()], ids=["items", "whole"])
def test_the_json_feature_of_datasets_holds_objects(feature):
    tokenizer = with_template("qwen2_5")
    table = datasets.Dataset.from_list([ROW], datasets.Features(messages=feature, tools=feature))
    table.to_parquet("a.parquet")
    table.save_to_disk("saved")
    assert learned("a.parquet", tokenizer) == learned("saved", tokenizer) == learned([ROW], tokenizer)


def test_both_forms_of_arrow_file():
    table = pyarrow.table({"text": ["a", "b"]})
    pyarrow.feather.write_feather(table, "file.arrow")
    with pyarrow.ipc.new_stream("stream.arrow", table.schema) as stream:
        stream.write(table)
    assert learned("file.arrow") == learned("stream.arrow") == ["<s>⟦a</s>⟧", "<s>⟦b</s>⟧"]
