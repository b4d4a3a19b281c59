import subprocess
import sys

from driving import kernel_file


def test_each_case_is_a_test_and_a_crash_fails_one_alone(tmp_path):
    source = """
        @seatrial.kernel("softmax", dtypes=["f32"])
        def softmax(x):
            return os.abort() if x.shape[1] == 2 else right_softmax(x)
    """
    kernel_file(tmp_path, source)
    (tmp_path / "test_mine.py").write_text(
        "from seatrial.testing import kernel_tests\n"
        "test_kernels = kernel_tests('kernels.py', cases=['softmax:cols=1/2/3', 'softmax:dtype=f16'])\n"
    )
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 2 passed, 1 skipped" in done.stdout
    assert "SIGABRT" in done.stdout
    assert "--case softmax:rows=16,cols=2,dtype=f32 --seed 0" in done.stdout
