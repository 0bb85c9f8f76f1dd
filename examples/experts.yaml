# A mixture of experts, with adapters on attention and on the experts, and the routers' balance loss.
base_model: allenai/OLMoE-1B-7B-0125-Instruct
dataset_path: ferry.jsonl
target_modules: [q_proj, k_proj, v_proj, o_proj, experts]
router_loss_weight: 0.01
