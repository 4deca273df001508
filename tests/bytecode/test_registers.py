from mlrt.bytecode.registers import allocate
from mlrt.text import parser
from tests.helpers import floats, function_of


def test_registers_are_reused_after_their_last_use():
    body = "%x = np.add(%a, %a) %y = np.add(%x, %b) %z = np.add(%y, %b) return %z"
    bytecode = allocate(parser.parse(function_of(body, floats(1), floats(1))).functions["main"])
    assert [i.last_uses for i in bytecode.instructions] == [
        (False, True),
        (True, False),
        (True, True),
    ]
    assert [bytecode.register[i.op.results[0]] for i in bytecode.instructions] == [2, 0, 2]
