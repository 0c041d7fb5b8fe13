"""The plan of a call under each strategy of context parallelism, on any implementation."""

import contextlib
from dataclasses import replace

from te_compat._src.call import Call, Operands, Results
from te_compat._src.context_parallel.all_gather import AllGather
from te_compat._src.context_parallel.all_to_all import Exchange, choose_exchange
from te_compat._src.context_parallel.orders import Order
from te_compat._src.context_parallel.ring import Ring
from te_compat._src.context_parallel.settings import ContextParallel, order_of, runs_in_steps
from te_compat._src.implementations import Implementation
from te_compat._src.mask import Mask
from te_compat._src.plan import Attend, Bound, Plan
from te_compat.errors import UnsupportedError


def plan(implementation: Implementation, call: Call, parallel: ContextParallel) -> Plan:
    in_parts, order = implementation.plan_in_parts, order_of(parallel)
    if runs_in_steps(parallel):
        if in_parts:
            return in_parts(call, Ring(order) if parallel.strategy == "ring" else AllGather(order))
        whole = implementation.plan(call)
        return replace(whole, attend=Bound(_on_whole_rows, (order, whole.attend)))
    if in_parts:
        exchange = choose_exchange(parallel, call.operands, may_use_ring=True)
        if exchange.ring:
            with contextlib.suppress(UnsupportedError):  # What a ring cannot take, spare heads can.
                return _around(
                    exchange, in_parts(exchange.call_of_a_rank(call), Ring(exchange.ring))
                )
    exchange = choose_exchange(parallel, call.operands, may_use_ring=False)
    return _around(exchange, implementation.plan(exchange.call_of_a_rank(call)))


def _around(exchange: Exchange, on_rank: Plan) -> Plan:
    attend = Bound(Exchange.around, (exchange, on_rank.attend))
    return replace(on_rank, attend=attend, around=f"an all-to-all over {exchange.ranks} ranks")


def _on_whole_rows(order: Order, attend: Attend, operands: Operands, mask: Mask) -> Results:
    """This gives the result of a ring or an all-gather, but saves no memory."""
    restored = operands.with_qkv(map(order.restore, operands.qkv))
    restored = restored._replace(bias=order.restore_logits(operands.bias))
    results = attend(restored, replace(mask, dense=order.restore_logits(mask.dense)))
    return results.by_token(order.reorder)
