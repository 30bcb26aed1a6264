"""The answers to SGLang's control messages for features that this engine does not have.

SGLang waits for most replies without a time-out. Its HTTP routes for all of these are refused
too, so this is the second line of defence.
"""

from typing import Any

import msgspec
from sglang.srt.managers import io_struct as io

REFUSED_WITH = {
    io.AddExternalCorpusReqInput: io.AddExternalCorpusReqOutput,
    io.AttachHiCacheStorageReqInput: io.AttachHiCacheStorageReqOutput,
    io.BeginWeightUpdateReqInput: io.BeginWeightUpdateReqOutput,
    io.CheckWeightsReqInput: io.CheckWeightsReqOutput,
    io.ClearHiCacheReqInput: io.ClearHiCacheReqOutput,
    io.DestroyWeightsUpdateGroupReqInput: io.DestroyWeightsUpdateGroupReqOutput,
    io.DetachHiCacheStorageReqInput: io.DetachHiCacheStorageReqOutput,
    io.DumperControlReqInput: io.DumperControlReqOutput,
    io.EndWeightUpdateReqInput: io.EndWeightUpdateReqOutput,
    io.GetHiCacheL3LayoutReq: io.GetHiCacheL3LayoutReqOutput,
    io.GetWeightsByNameReqInput: io.GetWeightsByNameReqOutput,
    io.InitWeightsSendGroupForRemoteInstanceReqInput: (
        io.InitWeightsSendGroupForRemoteInstanceReqOutput
    ),
    io.InitWeightsUpdateGroupReqInput: io.InitWeightsUpdateGroupReqOutput,
    io.LazyDumpTensorsReqInput: io.LazyDumpTensorsReqOutput,
    io.ListExternalCorporaReqInput: io.ListExternalCorporaReqOutput,
    io.LoadLoRAAdapterFromTensorsReqInput: io.LoRAUpdateOutput,
    io.LoadLoRAAdapterReqInput: io.LoRAUpdateOutput,
    io.OpenSessionReqInput: io.OpenSessionReqOutput,
    io.PdRoleSwitchReqInput: io.PdRoleSwitchReqOutput,
    io.ProfileReq: io.ProfileReqOutput,
    io.RemoveExternalCorpusReqInput: io.RemoveExternalCorpusReqOutput,
    io.RpcReqInput: io.RpcReqOutput,
    io.ScaleElasticEPReqInput: io.ScaleElasticEPReqOutput,
    io.SendWeightsToRemoteInstanceReqInput: io.SendWeightsToRemoteInstanceReqOutput,
    io.SetInternalStateReq: io.SetInternalStateReqOutput,
    io.UnloadLoRAAdapterReqInput: io.LoRAUpdateOutput,
    io.UpdateWeightFromDiskReqInput: io.UpdateWeightFromDiskReqOutput,
    io.UpdateWeightsFromDistributedReqInput: io.UpdateWeightsFromDistributedReqOutput,
    io.UpdateWeightsFromIPCReqInput: io.UpdateWeightsFromIPCReqOutput,
    io.UpdateWeightsFromTensorReqInput: io.UpdateWeightsFromTensorReqOutput,
    # These five replies cannot say no. They only keep the caller from waiting for ever.
    io.ExpertDistributionReq: io.ExpertDistributionReqOutput,
    io.ReleaseMemoryOccupationReqInput: io.ReleaseMemoryOccupationReqOutput,
    io.ResumeMemoryOccupationReqInput: io.ResumeMemoryOccupationReqOutput,
    io.SlowDownReqInput: io.SlowDownReqOutput,
    io.UpdateWeightVersionReqInput: io.UpdateWeightVersionReqOutput,
}

# Nobody waits for a reply to these.
DROPPED = (io.BlockReqInput, io.CloseSessionReqInput, io.EncoderDispatchErrorReq)


def refusal(message: Any) -> Any:
    reply = REFUSED_WITH[type(message)]
    reason = f"This server does not support {type(message).__name__}."
    values: dict[str, Any] = {
        **dict.fromkeys(["success", "updated"], False),
        **dict.fromkeys(["message", "error", "error_message"], reason),
        "session_id": getattr(message, "session_id", None),
        "response": [],
    }
    fields = msgspec.structs.fields(reply)
    return reply(**{f.name: values.get(f.name) for f in fields if f.required or f.name in values})
