// Faults in llama.cpp's recurrent state. Preloaded, each takes the place of a method of libllama.so.

#ifdef KEEPS_REJECTED_DRAFTS
// llama_memory_recurrent::set_rs_idx, which chooses the snapshot of the state that a rollback goes on from.
void _ZN22llama_memory_recurrent10set_rs_idxEij(void *memory, int sequence, unsigned snapshot) {}
#endif

#ifdef KEEPS_THE_LAST_REQUEST
// llama_memory_recurrent_context::get_rs_z, which names the state to clear for a new request.
int _ZNK30llama_memory_recurrent_context8get_rs_zEv(const void *context) { return -1; }
#endif
