import numpy as np
import pytest

import workbench as wb

TABLE = "subject,take,f0,f1\n007,01,0.5,1\n007,02,0.25,2\nNA,01,-3,1e-2\n"


@pytest.mark.parametrize(
    "content",
    [
        TABLE.encode(),
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace(",", ";").replace(".", ",").encode(),
        TABLE.replace(",", "\t").encode(),
        (TABLE.replace(",", ", ").replace("subject", "Subject") + "\n,,,\n").encode(),
    ],
    ids=["clean", "Excel", "semicolons", "tabs", "typed"],
)
def test_tables_as_people_save_them(tmp_path, content):
    (tmp_path / "f.csv").write_bytes(content)
    features = wb.load(tmp_path / "f.csv")
    assert features["subject"].values.tolist() == ["007", "007", "NA"]
    assert features.values[:, 0] == pytest.approx(np.array([[0.5, 1], [0.25, 2], [-3, 0.01]]))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TABLE.replace("0.25", "").encode(), "row 2.*'f0'"),
        (TABLE.encode("utf-16"), "UTF-8"),
        (b"1,2\n3,4\n", "'subject'"),
        (b"subject,f0\n1,a,2\n", "every column"),
    ],
)
def test_tables_that_cannot_be_read_name_the_cause(tmp_path, content, cause):
    (tmp_path / "f.csv").write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.load(tmp_path / "f.csv")


def test_opengaits_axes_and_labels_are_understood(tmp_path):
    values = np.arange(24.0).reshape(2, 4, 3)
    np.savez(
        tmp_path / "f.npz", embeddings=values, labels=["075", "076"], types=["nm-01", "cl-02"], views=["090", "000"]
    )
    features = wb.load(tmp_path / "f.npz")
    assert np.array_equal(features, values.transpose(0, 2, 1))
    assert (features["condition"].values.tolist(), features.attrs["protocol"]) == (["nm", "cl"], "casia-b")


def test_objects_in_an_npz_are_refused(tmp_path):
    np.savez(tmp_path / "f.npz", features=np.ones((1, 2)), labels=np.array([{}]))
    with pytest.raises(wb.WorkbenchError, match="refused"):
        wb.load(tmp_path / "f.npz")


def test_three_axes_must_be_named():
    with pytest.raises(wb.WorkbenchError, match="dims="):
        wb.embeddings(np.ones((2, 3, 4)), subject="a")
